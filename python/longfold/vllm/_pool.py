"""The memory of one worker's exact copies, and the tables that lead to it.

The pool is one array of units, each of which holds one page of one layer:

    slot 0: layer 0, layer 1, ... | slot 1: layer 0, layer 1, ... | ... | passing pages

A layer's view begins at its own unit of slot 0, so slot s is entry `s * layers` of every layer's view, and one table
serves them all. The passing pages are the inner pages of a prompt's chunk. Their copies are needed only while the chunk
attends to itself in one layer, so every layer uses the same units for them.
"""

from typing import NamedTuple

import torch

from longfold._formats import PAGE_TOKENS
from longfold.vllm._slots import NO_SLOT, Changes, Reach

_POOL_SHARE = 1 / 10  # Of the cache's budget.
_FEWEST_REQUESTS, _LARGEST_SHARE = 32, 1 / 3  # A small budget gives up more, so that it still serves a batch.


class PoolPlan(NamedTuple):
    """What one worker needs beside vLLM's blocks."""

    layers: int
    unit_bytes: int
    workspace_bytes: int
    step_tokens: int
    reach: Reach

    def slots(self, requests: int) -> int:
        return self.reach.slots(requests, self.step_tokens)

    def view_units(self, requests: int) -> int:
        """The entries of one layer's view."""
        return self.slots(requests) * self.layers + self.step_tokens // PAGE_TOKENS

    def pool_bytes(self, requests: int) -> int:
        return (self.view_units(requests) + self.layers) * self.unit_bytes

    def requests_within(self, budget: int, most: int) -> int:
        """How many requests may run at once if the user has not said."""

        def fitting(share: float) -> int:
            return sum(self.pool_bytes(requests) <= share * budget for requests in range(1, most + 1))

        return max(fitting(_POOL_SHARE), min(_FEWEST_REQUESTS, fitting(_LARGEST_SHARE)), 1)


class ExactPool:
    def __init__(self, plan: PoolPlan, requests: int, device: torch.device) -> None:
        self.plan = plan
        self.slots = plan.slots(requests)
        self._view_units = plan.view_units(requests)
        self._bytes = torch.zeros(plan.pool_bytes(requests), dtype=torch.uint8, device=device)

    def view(self, layer: int, kv_heads: int, head_bytes: int) -> torch.Tensor:
        unit = self.plan.unit_bytes
        return self._bytes.as_strided((self._view_units, kv_heads, head_bytes), (unit, head_bytes, 1), layer * unit)


class Workspace:
    """The kernels' working memory, which all layers share. It holds the plan of the last call."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self._last: tuple[int, object] = (0, None)

    def follows(self, order: int, call: object) -> bool:
        """Notes a call, and says whether an earlier layer of the same pass has just made an equal one.

        A pass always begins with a new plan. vLLM may have changed the tables in place, or be capturing a graph.
        """
        (last_order, last_call), self._last = self._last, (order, call)
        return last_order < order and last_call == call


class SlotTables:
    """The `exact_slots` of the layers that share one block table.

    `with_passing` is for a call that has just stored the step's chunk, and `lasting` for any other. At first all pages
    lead to slot 0, so that an engine's warm-up computes with finite numbers whatever tables it makes up.
    """

    def __init__(self, pool: ExactPool, pages: int, device: torch.device) -> None:
        self._layers = pool.plan.layers
        self._first_passing = pool.slots * self._layers
        self._tables = torch.zeros(2, pages, dtype=torch.int32, device=device)
        self.lasting, self.with_passing = self._tables
        self._passing: list[int] = []

    def clear(self, null_pages: int) -> None:
        """The null pages stay in slot 0, for the dummy batches of an idle rank."""
        self._tables[:, null_pages:] = NO_SLOT

    def apply(self, changes: Changes) -> None:
        """One copy from the host and one scatter, neither of which waits. Most decoding steps change nothing."""
        entries = dict.fromkeys(self._passing, (NO_SLOT, NO_SLOT))
        for page, slot in changes.slots.items():
            entries[page] = (NO_SLOT if slot == NO_SLOT else slot * self._layers,) * 2
        entries |= {page: (NO_SLOT, unit) for unit, page in enumerate(changes.passing, self._first_passing)}
        self._passing = changes.passing
        if entries:
            columns = [list(entries), *zip(*entries.values(), strict=True)]
            sent = torch.tensor(columns, dtype=torch.int32, device="cpu", pin_memory=self._tables.is_cuda)
            sent = sent.to(self._tables.device, non_blocking=True)
            self._tables[:, sent[0]] = sent[1:]

"""Longfold's paged operations as a contestant: shuffled pages, of which those are exact that a `Cache` keeps so."""

import itertools
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from longfold import Device, PagedBatch, PagedKernels, _core
from longfold._bench.cases import STREAMS, Answers, Case, Inputs, shuffled_table
from longfold._bench.jobs import Entry, Job
from longfold._bench.ours import ERROR_BOUND, Decoded, Loader
from longfold._bench.timing import Rounds
from longfold._bench.workload import copies_to_rotate
from longfold._formats import PAGE_TOKENS, Tiers

_LAYERS_PER_PLAN = 32
_PIECE_ELEMENTS = 2**22  # Of the keys in one call of `store`.


class Paged:
    """Cases share their tokens, and what a row of some length holds of them."""

    def __init__(self, device: Device, formats: list[str], longest: Case) -> None:
        piece_pages = max(_PIECE_ELEMENTS // (longest.kv_heads * longest.head_dim * PAGE_TOKENS), 1)
        loader = Loader(longest, device, piece_pages * PAGE_TOKENS)

        def held(name: str, length: int) -> Decoded:
            """A small cache of the streams alone tells that."""
            return replace(loader, case=Case(length, STREAMS, STREAMS, longest.head_dim)).decoded(name)

        self._formats, self._loader, self._held = formats, loader, cache(held)
        self._tokens = cache(lambda begin, end: loader.upload(np.arange(begin, end)))

    def entries(self, case: Case) -> list[Entry]:
        return [(name, partial(self._job, case, name)) for name in self._formats]

    def _job(self, case: Case, name: str) -> Job:
        loader = replace(self._loader, case=case)
        kernels = PagedKernels(case.kv_heads, case.head_dim, keys=name, values=name, device=loader.device)
        table = shuffled_table(case)
        layers, size = _empty_layers(kernels, case, table)
        for row, length in enumerate(case.lengths):
            for begin in range(0, length, loader.chunk):
                end = min(begin + loader.chunk, length)
                tables = _tables(kernels, table[row : row + 1], [end], end - begin)
                for layer in layers:
                    kernels.store(layer._replace(**tables), *self._tokens(begin, end))

        workspace, calls = _workspace(kernels, case, table), itertools.count()
        out = kernels.upload(np.zeros_like(loader.inputs.q))

        def attend(layer: int) -> None:
            reuse_plan = next(calls) % _LAYERS_PER_PLAN > 0
            kernels.attend(layers[layer], loader.q, out, workspace, max_queries=case.queries, reuse_plan=reuse_plan)

        attend(0)
        attend(len(layers) - 1)
        held = (self._held(name, length) for length in (case.lengths[0], case.lengths[-1]))
        answers = Answers(case, *(Inputs(loader.inputs.q, each.k, each.v) for each in held))
        error = answers.checked_error(out.numpy(), ERROR_BOUND)
        round_calls = _LAYERS_PER_PLAN if kernels.device.backend == "cuda" else None  # The others plan in every call.
        return Job(size, error, Rounds(attend, len(layers), loader.native.time, calls=round_calls))


def _empty_layers(kernels: PagedKernels, case: Case, table: NDArray[np.int32]) -> tuple[list[PagedBatch], int]:
    """Enough of them to rotate over, and the bytes that attention reads of one."""
    pages, tables = int(table.max()) + 1, _tables(kernels, table, case.lengths, case.queries)
    pools = {"pages": np.zeros((pages, case.kv_heads, kernels.head_bytes), np.uint8)}
    size = pools["pages"].nbytes
    if kernels.exact_head_bytes:
        exact = np.concatenate([row[_exact_pages(length)] for row, length in zip(table, case.lengths, strict=True)])
        slots = np.full(pages, -1, np.int32)
        slots[exact] = np.arange(len(exact))
        tables["exact_slots"] = kernels.upload(slots)
        pools["exact_pages"] = np.zeros((len(exact), case.kv_heads, kernels.exact_head_bytes), np.uint8)
        size += len(exact) * case.kv_heads * (kernels.exact_head_bytes - kernels.head_bytes)
    layers = ({name: kernels.upload(pool) for name, pool in pools.items()} for _ in range(copies_to_rotate(size)))
    return [PagedBatch(**layer, **tables) for layer in layers], size


def _workspace(kernels: PagedKernels, case: Case, table: NDArray[np.int32]) -> _core.Tensor:
    prefills = kernels.kernel(heads=case.heads, queries=case.queries, dtype="f16") == "prefill"
    size = kernels.workspace_bytes(
        heads=case.heads,
        rows=case.batch,
        row_pages=table.shape[1],
        queries=case.batch * case.queries,
        prefill_tokens=sum(case.lengths) if prefills else 0,
    )
    return kernels.upload(np.zeros(size, np.uint8))


def _exact_pages(length: int) -> list[int]:
    newest = range(max(length - Tiers.hot_tokens, 0) // PAGE_TOKENS, -(-length // PAGE_TOKENS))
    return sorted({0, *newest})


def _tables(kernels: PagedKernels, table: NDArray[np.int32], lengths: list[int], new: int) -> dict[str, _core.Tensor]:
    """The members of a batch whose rows each have `new` new tokens."""
    members = {"block_table": table, "lengths": lengths, "query_starts": new * np.arange(len(lengths) + 1)}
    return {name: kernels.upload(np.array(numbers, np.int32)) for name, numbers in members.items()}

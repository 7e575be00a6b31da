"""The contents of a cache, and the forward pass that is extending them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

import longfold as lf
from longfold import distributed
from longfold._cache import LayerStep, Scores
from longfold._formats import PAGE_TOKENS
from longfold.transformers._columns import NewColumns
from longfold.transformers._contents import Contents
from longfold.transformers._marks import UNKNOWN
from longfold.transformers._measurement import LayerInputs, Measurement
from longfold.transformers._recipe import Recipe
from longfold.transformers._states import LinearStates

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Pass:
    after: Contents  # What the batch will hold once every layer has had its tokens.
    new: NewColumns
    step: LayerStep
    runs: list[tuple[slice, LayerStep]]  # In place of `step`, if scored tokens must see others of the pass compressed.
    measurement: Measurement | None
    inputs: LayerInputs  # What the layers leave for the measurement.


class Batch:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.draft_tokens: int | None = None  # During assisted decoding: how far back the states must be able to go.
        self._pass: _Pass | None = None

    @property
    def recipe(self) -> Recipe:
        return self.contents.recipe

    @property
    def pages(self) -> lf.Cache:
        return self.contents.pages

    @property
    def length(self) -> int:
        """Without the columns of a pass that is under way."""
        return self.contents.length

    @property
    def rows(self) -> list[lf.Sequence]:
        """Within a pass, those that its layers extend."""
        return (self._pass.after if self._pass else self.contents).rows

    @property
    def states(self) -> LinearStates:
        """Within a pass, those that its layers update."""
        return (self._pass.after if self._pass else self.contents).states

    @property
    def is_plain_step(self) -> bool:
        """Within a pass: whether each row takes one token."""
        assert self._pass is not None
        return self._pass.new.is_decoding

    @property
    def layer_inputs(self) -> LayerInputs:
        """Within a decoding step: the tensors that each layer has had. They must keep their numbers until it ends."""
        assert self._pass is not None
        return self._pass.inputs

    def extend(self, new: NewColumns, run_layers: Callable[[], _T], scored: int = 0, **origin: Any) -> _T:
        """Add columns, which `run_layers` gives to each layer. If anything raises, the batch has all of them or none.

        The caller will see the predictions of the last `scored` columns. `origin` has the fields of `Contents` that
        say what computes them.
        """
        if self._pass is not None:
            raise ValueError("the cache is within a forward pass, which must end before another begins")
        after = self._extended(new, origin)
        step = after.pages._prepare_steps(after.rows, new.counts, new.packed_ids)
        inputs: LayerInputs = {}
        measurement = after.damage and Measurement(after.damage, after.recipe, new, after.length, inputs)
        try:
            self._pass = _Pass(after, new, step, _runs(after, new, scored), measurement, inputs)
            result = run_layers()
            # Both are copied while a GPU is busy.
            token_ids, damage = _joined_ids(self.contents, after, new), measurement and measurement.finish()
            after.pages.check()  # Tensors on a GPU could not be checked as they came.
            self.contents = replace(after, token_ids=token_ids, damage=damage and damage.after_warning(after.recipe))
            self._pass = None
        except BaseException:
            self.settle()
            raise
        return result

    def settle(self) -> None:
        """Take the tokens of an unfinished pass out of the pages. If this is interrupted, it can be called again."""
        if self._pass is None:
            return
        contents, rows = self.contents, self._pass.after.rows
        lengths = [contents.length - count for count in contents.padding] if rows is contents.rows else [0] * len(rows)
        for row, length in zip(rows, lengths, strict=True):  # A traceback may keep even the forks alive.
            row.truncate(length)
        self._pass = None

    def step(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> torch.Tensor:
        """Attend and append, within a pass. Takes [rows, heads, tokens, dim]; gives [rows, tokens, heads, dim]."""
        assert self._pass is not None
        new, runs = self._pass.new, self._pass.runs
        q, k, v = new.pack(q), new.pack(k), new.pack(v)
        if runs and self.recipe.compresses_what_it_sees(layer):
            out = torch.cat([step(layer, q[run], k[run], v[run], scores) for run, step in runs])
        else:
            out = self._pass.step(layer, q, k, v, scores)
        if self._pass.measurement:
            self._pass.measurement.take(layer, q, k, v, scores)
        return new.unpack(out)

    def append(
        self, keys_and_values: Sequence[tuple[torch.Tensor, torch.Tensor]], token_ids: torch.Tensor | None = None
    ) -> None:
        """Add unpadded tokens without attending: each layer's k and v, as [rows, kv_heads, tokens, dim].

        `token_ids` are [rows, tokens].
        """
        rows, _, tokens, _ = keys_and_values[0][0].shape
        token_ids = torch.full((rows, tokens), UNKNOWN) if token_ids is None else token_ids
        new = NewColumns(self.length, token_ids, mask=None, positions=None)

        def append_to_layers() -> None:
            for layer, (k, v) in enumerate(keys_and_values):
                ids = new.packed_ids or None
                self.pages.append(layer, self.rows, new.pack(k), new.pack(v), counts=new.counts, token_ids=ids)

        self.extend(new, append_to_layers)

    def require_ranks_agree(self, facts: Callable[[], object], complaint: str) -> None:
        """If the cache is sharded, raise ValueError on every rank unless all have the same facts."""
        if isinstance(pages := self.pages, distributed.Cache):
            pages._require_same(facts(), complaint)

    def _extended(self, new: NewColumns, origin: dict[str, Any]) -> Contents:
        """The token ids have their shape, and are unknown until the pass has been launched."""
        before, length = self.contents, self.length + new.width
        last = new.edge_positions(-1)
        offsets = [0] * len(new.counts) if last is None else [position + 1 - length for position in last]
        self.require_ranks_agree(
            lambda: (before.length, before.padding, new.padding, offsets, new.token_ids.tolist()),
            "has other tokens, embeddings or positions",
        )
        if before.length:
            require_continuation(before, new)
        jumps = before.jumps or [()] * len(offsets)
        if new.width > 1 or offsets != before.position_offsets:
            added = new.jumps(before.position_offsets or offsets)
            jumps = [earlier + later for earlier, later in zip(jumps, added, strict=True)]
        # Truncation undoes one token. A longer chunk can push a sliding window past the way back, so it gets forks.
        rows = before.rows if new.width == 1 else [row.fork() for row in before.rows]
        return replace(
            before,
            rows=rows or [before.pages.sequence() for _ in new.counts],
            padding=new.padding,
            position_offsets=offsets,
            jumps=jumps,
            token_ids=torch.tensor(UNKNOWN).expand(len(new.counts), length),
            states=before.states.fork(),
            **origin,
        )


def require_continuation(before: Contents, new: NewColumns) -> None:
    rows = len(new.counts)
    if rows != len(before.rows):
        raise ValueError(
            f"the cache holds {len(before.rows)} sequences, but the input has {rows}; "
            "use cache.batch_repeat_interleave() to widen it, or cache.reset() to start again"
        )
    if [min(count, before.length) for count in new.padding] != before.padding:
        raise ValueError("attention_mask must mask the same cached tokens as it did when they were added")
    for row, (first, due) in enumerate(zip(new.edge_positions(0) or (), before.next_positions(rows), strict=False)):
        assert new.positions is not None
        may_be_in_picture = first < due and len(new.positions) > 1 and before.token_ids[row, -1] < UNKNOWN
        if first < due and not may_be_in_picture:
            raise ValueError(
                f"row {row} of the input starts at position {first}, but its cached tokens end at {due - 1}; "
                "for a prompt that does not continue the cached one, call cache.reset() first"
            )


def _joined_ids(before: Contents, after: Contents, new: NewColumns) -> torch.Tensor:
    token_ids = new.marked_at(after.jumps)
    return torch.cat([before.token_ids, token_ids], dim=1) if before.length else token_ids


def _runs(after: Contents, new: NewColumns, scored: int) -> list[tuple[slice, LayerStep]]:
    """The packed tokens of a pass in runs, or none if each row is one run.

    The tokens up to the first scored one are a prompt, which attends over itself exactly. Each later token must find
    the same tokens compressed as in decoding, so a run ends wherever a page is compressed.
    """
    # A capacity has room for two hot tiers. Runs hold two, and the way back to earlier tokens would hold a third.
    if scored < 2 or (after.recipe.capacity and after.length > new.width):
        return []
    runs, packed, first = [], 0, after.recipe.first_compression
    for row, count, padding in zip(after.rows, new.counts, after.padding, strict=True):
        end = after.length - padding
        start, prompt_end = end - count, end - min(scored, count) + 1
        cuts = {max(length, prompt_end) for length in range(first, end, PAGE_TOKENS) if length > start}
        for low, high in itertools.pairwise(sorted({start, *cuts, end})):
            runs.append((row, slice(packed, packed := packed + high - low)))
    if len(runs) == len(new.counts) - new.counts.count(0):
        return []
    prepare = after.pages._prepare_steps
    return [(run, prepare([row], [run.stop - run.start], new.packed_ids[run])) for row, run in runs]

"""The contents of a cache, and the forward pass that is extending them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

import longfold as lf
from longfold import distributed
from longfold._cache import Scores
from longfold.transformers._columns import NewColumns
from longfold.transformers._contents import Contents
from longfold.transformers._marks import UNKNOWN
from longfold.transformers._measurement import LayerInputs, Measurement
from longfold.transformers._parts import Part
from longfold.transformers._recipe import Recipe
from longfold.transformers._states import States

_T = TypeVar("_T")

# A checkpoint lies this many columns before the end of a prompt. The next prompt of a chat often departs within those,
# where the template has opened the answer.
CHECKPOINT_GAP = 8


@dataclass
class _Pass:
    after: Contents  # What the batch will hold once every layer has had its tokens.
    new: NewColumns
    scored: int
    ends_prompt: bool
    part: Part
    measurement: Measurement | None
    inputs: LayerInputs  # What the layers leave for the measurement.
    thread: int = field(default_factory=threading.get_ident)


class Batch:
    implementation = "longfold"

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.draft_tokens: int | None = None  # During assisted decoding: how far back the states must be able to go.
        with torch.inference_mode(False):  # A compiled graph, in which this stands for the batch, writes to it.
            self.handle = torch.tensor(id(self), device="cpu")
        self._pass: _Pass | None = None
        # The layers read and write the rest within a pass. `start_layers` sets it.
        self.width = 0
        self.states = States()
        self.recorded: tuple[int, ...] = ()  # The states before so many of the last columns are kept too.
        self.may_see_ahead = False
        self.is_irregular = False  # Whether the decoder's input or output must be rearranged for its padding.
        self.updated: tuple[int, torch.Tensor, torch.Tensor] | None = None  # A layer, and what it has given the cache.
        self.attended = 0
        self.piece: tuple[slice, torch.Tensor] | None = None  # The rows and columns of a pass that goes row by row.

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
    def new(self) -> NewColumns:
        assert self._pass is not None
        return self._pass.new

    @property
    def is_plain_step(self) -> bool:
        """Within a pass: whether each row takes one token."""
        return self.new.is_decoding

    @property
    def layer_inputs(self) -> LayerInputs:
        """Within a decoding step: the tensors that each layer has had. They must keep their numbers until it ends."""
        assert self._pass is not None
        return self._pass.inputs

    @property
    def latent_maker(self) -> str | None:
        """The digest of the model whose pass is under way, with that of its hooks, if both are known."""
        if torch.compiler.is_compiling() or self._pass is None or (hooks := self._pass.after.hooks.latest) is None:
            return None
        return self._pass.after.maker and self._pass.after.maker + hooks

    @property
    def goes_row_by_row(self) -> bool:
        """Transformers keeps padding out of a state only before a row's first token, and not in a single column."""
        new = self.new
        if new.is_decoding or not (self.recipe.geometry.states and any(new.counts)):
            return False
        return new.width == 1 or new.has_inner_padding or self._goes_by_token

    @property
    def _goes_by_token(self) -> bool:
        return self.recipe.geometry.resumes_by_token and bool(self.contents.states.tensors())

    @property
    def is_in_own_pass(self) -> bool:
        return self._pass is not None and self._pass.thread == threading.get_ident()

    def begin(self, new: NewColumns, scored: int = 0, ends_prompt: bool = False, **origin: Any) -> None:
        """Start a pass, which `finish` or `settle` ends.

        The caller will see the predictions of the last `scored` columns. `origin` has the fields of `Contents` that
        say what computes them.
        """
        if self._pass is not None:
            raise ValueError("the cache is within a forward pass, which must end before another begins")
        after = self._extended(new, origin)
        if ends_prompt and new.width <= CHECKPOINT_GAP:
            after = after.with_checkpoint(self.contents)
        inputs: LayerInputs = {}
        measurement = Measurement(after.damage, after.recipe, new, after.length, inputs) if after.damage else None
        part = Part(after, new, after.rows, self.contents.rows or [None] * len(after.rows), scored)
        self._pass = _Pass(after, new, scored, ends_prompt, part, measurement, inputs)

    def start_layers(self, width: int, ends_prompt: bool, may_see_ahead: bool) -> None:
        """torch.compile can follow this, which it cannot do with `begin`."""
        geometry, self.is_irregular = self.recipe.geometry, False
        self.width, self.may_see_ahead, self.updated, self.attended = width, may_see_ahead, None, 0
        self.states, self.piece = self.contents.states.fork(geometry.writes_states), None
        self.recorded = tuple(range(1, (self.draft_tokens or 0) + 1))
        if ends_prompt and width > CHECKPOINT_GAP and not self.recipe.capacity:
            self.recorded = (CHECKPOINT_GAP,)

    def finish(self, states: States) -> None:
        assert self._pass is not None
        before, after, new = self.contents, self._pass.after, self._pass.new
        states = states if any(new.counts) else before.states.before_last(0)
        token_ids = torch.full_like(new.token_ids, UNKNOWN) if self._pass.part.has_seen_ahead else new.marked_ids()
        # Both are copied while a GPU is busy.
        token_ids = torch.cat([before.token_ids, token_ids], dim=1) if before.length else token_ids
        damage = self._pass.measurement.finish() if self._pass.measurement else after.damage
        after.pages.check()  # Tensors on a GPU could not be checked as they came.
        after = replace(after, token_ids=token_ids, states=states, damage=damage and damage.after_warning(after.recipe))
        if self._pass.ends_prompt and new.width > CHECKPOINT_GAP and after.takes_checkpoints:
            back = CHECKPOINT_GAP if states.can_go_back(CHECKPOINT_GAP) else 0
            after = after.truncated(after.length).with_checkpoint(after.truncated(after.length - back))
        self.contents = after
        self.states, self._pass = States(), None

    def settle(self) -> None:
        """Take the tokens of an unfinished pass out of the pages. If this is interrupted, it can be called again."""
        if self._pass is None:
            return
        contents, rows = self.contents, self._pass.after.rows
        lengths = contents.counts if rows is contents.rows else [0] * len(rows)
        for row, length in zip(rows, lengths, strict=True):  # A traceback may keep even the forks alive.
            row.truncate(length)
        self.states, self.updated, self._pass = States(), None, None

    def row_by_row(self, run_layers: Callable[[int, torch.Tensor], _T]) -> list[tuple[int, torch.Tensor, _T]]:
        """Within a pass: gives the layers one row at a time, and only the columns of its tokens.

        Returns the row, the columns and the result of each call.
        """
        assert self._pass is not None
        own, whole, states = self._pass, self._pass.part, self.states
        results, rows_states, damage = [], [], own.after.damage
        longest, self.recorded, own.measurement = own.new.padding.index(min(own.new.padding)), (), None
        for row, count in enumerate(own.new.counts):
            self.states, rows = states.select([row]), slice(row, row + 1)
            self.width = 1 if self._goes_by_token else max(count, 1)
            for start in range(0, count, self.width):
                tokens = slice(start, start + self.width)
                after = replace(own.after, token_ids=own.after.token_ids[:, : own.after.length - count + tokens.stop])
                new, scored = own.new.of_row(row, tokens), min(own.new.tokens_in_last(row, own.scored), self.width)
                own.part = Part(after, new, whole.rows[rows], whole.pasts[rows], scored)
                if row == longest and damage:
                    own.measurement = Measurement(damage, after.recipe, new, after.length, {})
                self.piece = rows, (columns := own.new.columns_of(row)[tokens])
                results.append((row, columns, run_layers(row, columns)))
                damage, own.measurement = own.measurement.finish() if own.measurement else damage, None
                whole.has_seen_ahead |= own.part.has_seen_ahead
            rows_states.append(self.states)
        own.after, own.part = replace(own.after, damage=damage), whole
        self.states, self.piece = States.joined(rows_states, self.recipe.geometry.states), None
        return results

    def sink_logits(self, sinks: torch.Tensor) -> Any:
        """A list would wait for the GPU. Ranks compare theirs on the host."""
        return sinks.detach() if sinks.is_cuda and self.recipe.group is None else sinks.tolist()

    def attend(
        self,
        layer: int,
        is_shared: bool,
        sees_next: torch.Tensor | None,
        scores: Scores,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
    ) -> torch.Tensor:
        """Within a pass. Takes [rows, heads, columns, dim]; gives [rows, columns, heads, dim].

        With `is_shared`, `layer` has stored k and v already, and q may be of the last columns alone. `sees_next` is
        from Longfold's mask function.
        """
        assert self._pass is not None
        part = self._pass.part
        out = part.attend_shared(layer, (q, k, v), scores) if is_shared else self.step(layer, q, k, v, scores)
        if sees_next is not None:
            part.attend_blocks(layer, (q, k, v), scores, sees_next[:, 0, :, 0], out)
        return out

    def step(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> torch.Tensor:
        """Attend causally, and append."""
        assert self._pass is not None
        part = self._pass.part
        q, k, v = part.new.pack(q), part.new.pack(k), part.new.pack(v)
        out = part.step(layer, q, k, v, scores)
        if self._pass.measurement:
            self._pass.measurement.take(layer, q, k, v, scores)
        return part.new.unpack(out)

    def append(
        self, keys_and_values: Sequence[tuple[torch.Tensor, torch.Tensor]], token_ids: torch.Tensor | None = None
    ) -> None:
        """Add unpadded tokens without attending: each layer's k and v, as [rows, kv_heads, tokens, dim].

        `token_ids` are [rows, tokens].
        """
        rows, _, tokens, _ = keys_and_values[0][0].shape
        token_ids = torch.full((rows, tokens), UNKNOWN) if token_ids is None else token_ids
        new = NewColumns(self.contents, token_ids, mask=None, positions=None)

        try:
            self.begin(new)
            for layer, (k, v) in enumerate(keys_and_values):
                ids = new.packed_ids or None
                self.pages.append(layer, self.rows, new.pack(k), new.pack(v), counts=new.counts, token_ids=ids)
            self.finish(self.contents.states)
        except BaseException:
            self.settle()
            raise

    def require_ranks_agree(self, facts: Callable[[], object], complaint: str) -> None:
        """If the cache is sharded, raise ValueError on every rank unless all have the same facts."""
        if isinstance(pages := self.pages, distributed.Cache):
            pages._require_same(facts(), complaint)

    def _extended(self, new: NewColumns, origin: dict[str, Any]) -> Contents:
        """The token ids have their shape, and are unknown until the pass has been launched."""
        before = self.contents
        self.require_ranks_agree(
            lambda: (before.length, new.padding, new.counts, new.position_offsets, new.ids),
            "has other tokens, embeddings or positions",
        )
        # Truncation undoes one token. A longer chunk can push a sliding window past the way back, so it gets forks.
        rows = before.rows if new.width == 1 else [row.fork() for row in before.rows]
        return replace(
            before,
            rows=rows or [before.pages.sequence() for _ in new.counts],
            padding=new.padding,
            mask=new.mask,
            position_offsets=new.position_offsets,
            jumps=new.jumps_after(before),
            token_ids=torch.tensor(UNKNOWN).expand(len(new.counts), before.length + new.width),
            **origin,
        )

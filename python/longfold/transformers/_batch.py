"""Transformers' rectangular, left-padded batch as one Longfold sequence a row. Padding is counted, never stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

import longfold as lf
from longfold._cache import LayerStep, Scores
from longfold.transformers._columns import NewColumns
from longfold.transformers._damage import Errors, Measurement
from longfold.transformers._recipe import Recipe
from longfold.transformers._states import LinearStates

UNKNOWN_ID = -1  # Of a token that came as an embedding.
_NO_IDS = torch.empty(0, 0, dtype=torch.long)


class Batch:
    def __init__(self, recipe: Recipe, pages: lf.Cache) -> None:
        self.recipe, self.pages = recipe, pages
        self.errors: Errors | None = None  # Until they are measured.
        self.draft_tokens: int | None = None  # During assisted decoding: how far back the states must be able to go.
        self.rows: list[lf.Sequence] = []
        self.padding: list[int] = []  # How many of each row's first columns are padding.
        self.token_ids = _NO_IDS  # [rows, columns]. It is replaced, never written to.
        self.states = LinearStates()
        self.next_rotary_position = 0  # At least this, in a multimodal model: an image has more tokens than positions.
        self._extension: tuple[NewColumns, LayerStep, Measurement | None] | None = None  # Inside `extending`.

    @property
    def length(self) -> int:
        """In columns, as Transformers counts: padding included."""
        return self.token_ids.shape[1]

    @property
    def is_plain_step(self) -> bool:
        """Inside `extending`: whether each row takes one token, and each layer does nothing but attend and append."""
        assert self._extension is not None
        new, _, measurement = self._extension
        return new.is_decoding and measurement is None

    @contextmanager
    def extending(
        self, rows: int, tokens: int, mask: torch.Tensor | None, token_ids: torch.Tensor | None
    ) -> Iterator[NewColumns]:
        """Add `tokens` columns, which the block gives to each layer. If it raises, the batch is left without them."""
        if self.length and rows != len(self.rows):
            raise ValueError(
                f"the cache holds {len(self.rows)} sequences, but the input has {rows}; "
                "use cache.batch_repeat_interleave() to widen it, or cache.reset() to start again"
            )
        padding = left_padding(mask, rows, self.length + tokens)
        if self.length and [min(count, self.length) for count in padding] != self.padding:
            raise ValueError("attention_mask must mask the same cached tokens as it did when they were added")

        token_ids = None if token_ids is None else token_ids.cpu()
        new = NewColumns(tokens, [min(self.length + tokens - count, tokens) for count in padding], token_ids)
        new_ids = torch.full((rows, tokens), UNKNOWN_ID) if token_ids is None else token_ids
        all_ids = torch.cat([self.token_ids, new_ids], dim=1) if self.length else new_ids.clone()

        # Truncation undoes one token. A longer chunk can push a sliding window past the way back, so it gets forks.
        rows_before = self.rows if tokens == 1 else [row.fork() for row in self.rows]
        padding_before, states_before = self.padding, self.states
        try:
            if not self.length:
                self.rows = [self.pages.sequence() for _ in range(rows)]
            self.padding, self.states = padding, self.states.fork()
            measurement = self._due_measurement(new, all_ids)
            self._extension = new, self.pages._prepare_steps(self.rows, new.counts, new.token_ids or []), measurement
            yield new
            self.pages.check()  # Tensors on a GPU could not be checked as they came.
            if measurement:
                self.errors = measurement.finish()
        except BaseException:
            self.rows, self.padding, self.states = rows_before, padding_before, states_before
            for row, count in zip(self.rows, self.padding, strict=True):
                row.truncate(self.length - count)
            raise
        finally:
            self._extension = None
        self.token_ids = all_ids

    def step(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> torch.Tensor:
        """Attend and append, inside `extending`. Takes [rows, heads, tokens, dim]; gives [rows, tokens, heads, dim]."""
        assert self._extension is not None
        new, step, measurement = self._extension
        if measurement:
            measurement.take(layer, q, k, v, scores)
        return new.unpack(step(layer, new.pack(q), new.pack(k), new.pack(v), scores))

    def _due_measurement(self, new: NewColumns, all_ids: torch.Tensor) -> Measurement | None:
        if self.errors is not None:
            return None
        row = self.padding.index(min(self.padding))
        token_ids, count = all_ids[row, self.padding[row] :], new.counts[row]
        if not len(token_ids) - count < self.recipe.first_compression <= len(token_ids):
            return None
        known_ids = [] if UNKNOWN_ID in token_ids else token_ids.tolist()
        return Measurement(self.recipe, row, self.rows[row], count, known_ids)

    def append(
        self, keys_and_values: Sequence[tuple[torch.Tensor, torch.Tensor]], token_ids: torch.Tensor | None = None
    ) -> None:
        """Add unpadded tokens without attending: each layer's k and v, as [rows, kv_heads, tokens, dim].

        `token_ids` are [rows, tokens].
        """
        rows, _, tokens, _ = keys_and_values[0][0].shape
        with self.extending(rows, tokens, mask=None, token_ids=token_ids) as new:
            for layer, (k, v) in enumerate(keys_and_values):
                self.pages.append(
                    layer, self.rows, new.pack(k), new.pack(v), counts=new.counts, token_ids=new.token_ids
                )

    def select(self, indices: Sequence[int]) -> None:
        """Keep the rows at `indices`, in that order. A row that is named again is forked."""
        if (capacity := self.recipe.capacity) and len(indices) > capacity.rows:
            raise ValueError(
                f"the memory budget was shared out among {capacity.rows} sequences, not {len(indices)}; "
                "call cache.reset(), and start with them all"
            )
        chosen: list[lf.Sequence] = []
        for index in indices:
            row = self.rows[index]
            chosen.append(row.fork() if any(row is earlier for earlier in chosen) else row)
        padding, states = [self.padding[index] for index in indices], self.states.select(indices)
        self.rows, self.padding, self.states, self.token_ids = chosen, padding, states, self.token_ids[list(indices)]

    def truncate(self, length: int) -> None:
        """Keep the first `length` columns."""
        if length == 0:
            self.rows, self.padding, self.token_ids = [], [], _NO_IDS
            self.states, self.next_rotary_position = LinearStates(), 0
            return
        states = self.states.before_last(self.length - length)
        if length == self.length:
            self.states = states
            return
        # A sliding window may refuse one row and not another, so the rows are replaced only once all are cut.
        rows = [row.fork() for row in self.rows]
        padding = [min(count, length) for count in self.padding]
        for row, count in zip(rows, padding, strict=True):
            row.truncate(length - count)
        self.next_rotary_position = max(self.next_rotary_position - (self.length - length), 0)
        self.rows, self.padding, self.states, self.token_ids = rows, padding, states, self.token_ids[:, :length]

    def fork(self) -> "Batch":
        copy = Batch(self.recipe, self.pages)
        copy.copy_from(self)
        return copy

    def copy_from(self, other: "Batch") -> None:
        self.rows, self.padding = [row.fork() for row in other.rows], list(other.padding)
        self.recipe, self.pages, self.errors, self.token_ids = other.recipe, other.pages, other.errors, other.token_ids
        self.states, self.next_rotary_position = other.states.fork(), other.next_rotary_position


def left_padding(mask: torch.Tensor | None, rows: int, columns: int) -> list[int]:
    """Count the padding of each row of an attention mask, and refuse a mask that says anything more."""
    if mask is None:
        return [0] * rows
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        given = f"a {mask.ndim}-D one" if isinstance(mask, torch.Tensor) else f"a {type(mask).__name__}"
        raise ValueError(f"Longfold takes a 2-D attention_mask of [batch, tokens], not {given}")
    if mask.shape != (rows, columns):
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, but the cached and new tokens make {[rows, columns]}; "
            "for a prompt that does not continue the cached one, call cache.reset() first"
        )
    if mask.all():
        return [0] * rows
    visible = mask.bool()
    if (visible[:, :-1] & ~visible[:, 1:]).any():
        raise ValueError(
            "attention_mask hides a token that follows a visible one, but Longfold serves left padding only; "
            'set padding_side="left" on the tokenizer'
        )
    return (~visible).sum(dim=1).tolist()

"""All that a cache holds, as one value. A change makes a new value, so an interrupt leaves the old one or the new."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

import longfold as lf
from longfold.transformers._columns import Jumps
from longfold.transformers._damage import Damage
from longfold.transformers._hooks import Hooks
from longfold.transformers._marks import UNKNOWN
from longfold.transformers._recipe import Recipe
from longfold.transformers._states import States

_NO_IDS = torch.empty(0, 0, dtype=torch.long)
_MOST_CHECKPOINTS = 3


@dataclass(frozen=True, eq=False)
class Contents:
    """Transformers' rectangular batch as one Longfold sequence a row. Padding is noted, never stored.

    The lists have an entry for each row. They and the tensors are never written to.
    """

    recipe: Recipe
    pages: lf.Cache
    rows: list[lf.Sequence] = field(default_factory=list)
    padding: list[int] = field(default_factory=list)  # How many of the row's columns are padding.
    mask: torch.Tensor | None = None  # [rows, columns] on any device: which are tokens. None if all are.
    # The position of the row's next token, less the number of its tokens. A picture has fewer positions than tokens.
    position_offsets: list[int] = field(default_factory=list)
    jumps: list[Jumps] = field(default_factory=list)  # The way back to the row's earlier offsets.
    token_ids: torch.Tensor = _NO_IDS  # [rows, columns], with marks for what has no id.
    states: States = field(default_factory=States)
    maker: str | None = None  # The digest of the model that computed the tokens.
    hooks: Hooks = field(default_factory=Hooks)  # Those that were in that model.
    # The digest of the vision model that encoded the pictures. It is empty if several did, and None if none is known.
    picture_maker: str | None = None
    adapters: list[str] = field(default_factory=list)  # Of each row, if PEFT's `adapter_names` gave each its own.
    has_long_rope: bool = False  # Whether the keys were turned by a RoPE that had changed for a long text.
    damage: Damage | None = field(default_factory=Damage)  # None if nothing is to be measured.
    # The same rows at earlier points, oldest first, for where a window or a state cannot go back.
    checkpoints: tuple["Contents", ...] = ()

    @property
    def length(self) -> int:
        """In columns, as Transformers counts: padding included."""
        return self.token_ids.shape[1]

    @property
    def counts(self) -> list[int]:
        """Of each row's tokens."""
        return [self.length - count for count in self.padding]

    @property
    def has_marks(self) -> bool:
        """Whether it holds a picture or an embedding."""
        return bool((self.token_ids < UNKNOWN).any())

    @property
    def takes_checkpoints(self) -> bool:
        """A memory budget has no room for them."""
        return self.recipe.geometry.forgets and not self.recipe.capacity

    @property
    def state_bytes(self) -> int:
        tensors = {id(x): x for each in (self, *self.checkpoints) for x in each.states.tensors()}
        return sum(x.nbytes for x in tensors.values())

    def row_ids(self, row: int) -> torch.Tensor:
        """Without the padding."""
        return self.token_ids[row] if self.mask is None else self.token_ids[row, self.mask[row].cpu()]

    def row_positions(self, row: int) -> torch.Tensor:
        """Of the row's tokens. Within a picture, the furthest on any axis."""
        offsets = torch.full((self.counts[row],), self.position_offsets[row])
        for index, before in reversed(self.jumps[row]):
            offsets[:index] = before
        return torch.arange(len(offsets)) + offsets

    def next_positions(self, rows: int) -> list[int]:
        """For an input whose `rows` repeat the cache's, or are repeated in it."""
        own = [count + offset for count, offset in zip(self.counts, self.position_offsets, strict=True)] or [0]
        return [own[row * len(own) // rows] for row in range(rows)]

    def default_positions(self, is_token: torch.Tensor) -> torch.Tensor:
        """For new [rows, columns] that come without any. Padding repeats the position before it."""
        starts = torch.tensor(self.next_positions(len(is_token))).to(is_token.device)
        return (starts[:, None] + is_token.cumsum(dim=1) - 1).clamp(min=0)

    def selected(self, indices: Sequence[int]) -> "Contents":
        """The rows at `indices`, in that order. A row that is named again is forked."""
        if (capacity := self.recipe.capacity) and len(indices) > capacity.rows:
            raise ValueError(
                f"the memory budget was shared out among {capacity.rows} sequences, not {len(indices)}; "
                "call cache.reset(), and start with them all"
            )
        if not indices:
            return self.truncated(0)
        if list(indices) == list(range(len(self.rows))):
            return self
        rows: list[lf.Sequence] = []
        for index in indices:
            row = self.rows[index]
            rows.append(row.fork() if any(row is earlier for earlier in rows) else row)
        padding = [self.padding[index] for index in indices]
        return replace(
            self,
            rows=rows,
            padding=padding,
            mask=self.mask[list(indices)] if self.mask is not None and any(padding) else None,
            position_offsets=[self.position_offsets[index] for index in indices],
            jumps=[self.jumps[index] for index in indices],
            adapters=self.adapters and [self.adapters[index] for index in indices],
            token_ids=self.token_ids[list(indices)],
            states=self.states.select(indices),
            checkpoints=tuple(each.selected(indices) for each in self.checkpoints),
        )

    def truncated(self, length: int) -> "Contents":
        """The first `length` columns. Raises ValueError if a window or a recurrent state cannot go back so far."""
        if length == 0:
            return Contents(self.recipe, self.pages)
        states = self.states.before_last(self.length - length)
        if length == self.length:
            return replace(self, states=states)
        mask = None if self.mask is None else self.mask[:, :length]
        return self._cut(self.token_ids[:, :length], mask, states)

    def laid_out(self, is_token: torch.Tensor) -> "Contents":
        """Each row's first tokens, in the columns that `is_token` gives them. Raises ValueError as `truncated` does."""
        counts = is_token.sum(dim=1).tolist()
        states = self.states.before_last(0)
        if states.tensors() and counts != self.counts:
            raise ValueError("a recurrent state cannot be cropped")
        token_ids = torch.zeros(is_token.shape, dtype=torch.long)
        token_ids[is_token] = torch.cat([self.row_ids(row)[:count] for row, count in enumerate(counts)])
        return self._cut(token_ids, is_token, states)

    def forked(self) -> "Contents":
        return replace(self, rows=[row.fork() for row in self.rows])

    def with_checkpoint(self, earlier: "Contents") -> "Contents":
        """`earlier` has the start of the same rows."""
        if not (earlier.length and self.takes_checkpoints):
            return self
        kept = [each for each in self.checkpoints if each.counts != earlier.counts]
        checkpoint = replace(earlier.truncated(earlier.length).forked(), checkpoints=())
        return replace(self, checkpoints=(*kept, checkpoint)[-_MOST_CHECKPOINTS:])

    def with_checkpoints_of(self, later: "Contents") -> "Contents":
        """`later` has the same rows, and more of their tokens."""
        return replace(self, checkpoints=later._checkpoints_within(self.counts))

    def _checkpoints_within(self, counts: list[int]) -> tuple["Contents", ...]:
        return tuple(each for each in self.checkpoints if all(map(int.__le__, each.counts, counts)))

    def _cut(self, token_ids: torch.Tensor, mask: torch.Tensor | None, states: States) -> "Contents":
        length = token_ids.shape[1]
        counts = [length] * len(self.rows) if mask is None else mask.sum(dim=1).tolist()
        rows = [row.fork() for row in self.rows]
        for row, count in zip(rows, counts, strict=True):
            row.truncate(count)
        offsets = [
            next((before for index, before in jumps if index >= count), offset) if count else 0
            for jumps, offset, count in zip(self.jumps, self.position_offsets, counts, strict=True)
        ]
        return replace(
            self,
            rows=rows,
            padding=[length - count for count in counts],
            mask=mask if min(counts) < length else None,
            position_offsets=offsets,
            jumps=[tuple(x for x in jumps if x[0] < count) for jumps, count in zip(self.jumps, counts, strict=True)],
            token_ids=token_ids,
            states=states,
            damage=self.damage and self.damage.truncated(length, max(self.counts) - max(counts)),
            checkpoints=self._checkpoints_within(counts),
        )

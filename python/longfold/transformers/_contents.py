"""All that a cache holds, as one value. A change makes a new value, so an interrupt leaves the old one or the new."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

import longfold as lf
from longfold.transformers._columns import Jumps
from longfold.transformers._damage import Damage
from longfold.transformers._recipe import Recipe
from longfold.transformers._states import LinearStates

_NO_IDS = torch.empty(0, 0, dtype=torch.long)


@dataclass(frozen=True, eq=False)
class Contents:
    """Transformers' rectangular, left-padded batch as one Longfold sequence a row. Padding is counted, never stored.

    The lists have an entry for each row. They and the tensors are never written to.
    """

    recipe: Recipe
    pages: lf.Cache
    rows: list[lf.Sequence] = field(default_factory=list)
    padding: list[int] = field(default_factory=list)  # How many of the row's first columns are padding.
    # The position of the row's next token, less its column. Padding has no positions, and a picture fewer than tokens.
    position_offsets: list[int] = field(default_factory=list)
    jumps: list[Jumps] = field(default_factory=list)  # The way back to the row's earlier offsets.
    token_ids: torch.Tensor = _NO_IDS  # [rows, columns], with marks for what has no id.
    states: LinearStates = field(default_factory=LinearStates)
    maker: str | None = None  # The digest of the model that computed the tokens.
    adapters: list[str] = field(default_factory=list)  # Of each row, if PEFT's `adapter_names` gave each its own.
    has_long_rope: bool = False  # Whether the keys were turned by a RoPE that had changed for a long text.
    damage: Damage | None = field(default_factory=Damage)  # None if nothing is to be measured.

    @property
    def length(self) -> int:
        """In columns, as Transformers counts: padding included."""
        return self.token_ids.shape[1]

    def next_positions(self, rows: int, of_first_token: int = 0) -> list[int]:
        """For an input whose `rows` repeat the cache's, or are repeated in it."""
        if not self.rows:
            return [of_first_token] * rows
        own = [
            self.length + offset if count < self.length else of_first_token
            for count, offset in zip(self.padding, self.position_offsets, strict=True)
        ]
        return [own[row * len(own) // rows] for row in range(rows)]

    def default_positions(self, rows: int, width: int, device: torch.device) -> torch.Tensor:
        """[rows, width] for a forward pass that gives none. As in Transformers, its padding takes positions too."""
        starts = torch.tensor(self.next_positions(rows, of_first_token=self.length))
        return (starts[:, None] + torch.arange(width)).to(device)

    def token_positions(self) -> torch.Tensor:
        """[rows, columns]. They hold for the tokens after a row's last picture or jump."""
        return torch.arange(self.length) + torch.tensor(self.position_offsets)[:, None]

    def selected(self, indices: Sequence[int]) -> "Contents":
        """The rows at `indices`, in that order. A row that is named again is forked."""
        if (capacity := self.recipe.capacity) and len(indices) > capacity.rows:
            raise ValueError(
                f"the memory budget was shared out among {capacity.rows} sequences, not {len(indices)}; "
                "call cache.reset(), and start with them all"
            )
        if not indices:
            return self.truncated(0)
        rows: list[lf.Sequence] = []
        for index in indices:
            row = self.rows[index]
            rows.append(row.fork() if any(row is earlier for earlier in rows) else row)
        return replace(
            self,
            rows=rows,
            padding=[self.padding[index] for index in indices],
            position_offsets=[self.position_offsets[index] for index in indices],
            jumps=[self.jumps[index] for index in indices],
            adapters=self.adapters and [self.adapters[index] for index in indices],
            token_ids=self.token_ids[list(indices)],
            states=self.states.select(indices),
        )

    def truncated(self, length: int) -> "Contents":
        """The first `length` columns. Raises ValueError if a window or a recurrent state cannot go back so far."""
        if length == 0:
            return Contents(self.recipe, self.pages)
        states = self.states.before_last(self.length - length)
        if length == self.length:
            return replace(self, states=states)
        rows, padding = [row.fork() for row in self.rows], [min(count, length) for count in self.padding]
        for row, count in zip(rows, padding, strict=True):
            row.truncate(length - count)
        offsets = [
            next((before for column, before in jumps if column >= length), offset)
            for jumps, offset in zip(self.jumps, self.position_offsets, strict=True)
        ]
        return replace(
            self,
            rows=rows,
            padding=padding,
            position_offsets=offsets,
            jumps=[tuple(jump for jump in jumps if jump[0] < length) for jumps in self.jumps],
            token_ids=self.token_ids[:, :length],
            states=states,
            damage=self.damage and self.damage.truncated(length, self.length - length),
        )

    def forked(self) -> "Contents":
        return replace(self, rows=[row.fork() for row in self.rows], states=self.states.fork())

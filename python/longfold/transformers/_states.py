"""What the convolutions and recurrences of a hybrid model remember of a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from longfold.transformers._geometry import State, StateKey


@dataclass(frozen=True)
class States:
    """Each tensor has an entry for each row. There are none before the first token, or in a model without states."""

    convolution: dict[StateKey, torch.Tensor] = field(default_factory=dict)  # The last inputs: [rows, channels, width].
    recurrent: dict[StateKey, torch.Tensor] = field(default_factory=dict)
    # Only after a forward pass that has recorded them: the states before so many of its last columns.
    earlier: dict[int, "States"] = field(default_factory=dict)

    @classmethod
    def joined(cls, rows: Sequence["States"], kinds: Sequence[State]) -> "States":
        """From those of single rows. A row that has had no token gets zeros."""
        whole = cls()
        for state in kinds:
            zeros = torch.zeros(1, *state.shape, dtype=state.dtype, device=state.device)
            parts = [getattr(row, state.kind).get(state.key, zeros) for row in rows]
            getattr(whole, state.kind)[state.key] = torch.cat(parts)
        return whole

    def tensors(self) -> list[torch.Tensor]:
        return [*self.convolution.values(), *self.recurrent.values()]

    def fork(self, writes_states: bool) -> "States":
        """For a pass to work on. Transformers updates the small convolution states in place."""
        recurrent = {key: x.clone() if writes_states else x for key, x in self.recurrent.items()}
        return States({key: x.clone() for key, x in self.convolution.items()}, recurrent)

    def select(self, rows: Sequence[int]) -> "States":
        return self._map(lambda x: x[list(rows)])

    def before(self, columns: int) -> "States":
        """For a pass to record in."""
        if columns and columns not in self.earlier:
            self.earlier[columns] = States()
        return self.earlier[columns] if columns else self

    def can_go_back(self, columns: int) -> bool:
        return columns == 0 or len(self.earlier.get(columns, States()).tensors()) == len(self.tensors())

    def before_last(self, columns: int) -> "States":
        if not self.can_go_back(columns):
            raise ValueError("a recurrent state cannot be cropped; keep a copy.deepcopy of the cache to go back to")
        return self.earlier.get(columns, self)._map(lambda x: x)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "States":
        both = (self.convolution, self.recurrent)
        convolution, recurrent = ({key: change(x) for key, x in states.items()} for states in both)
        return States(convolution, recurrent)

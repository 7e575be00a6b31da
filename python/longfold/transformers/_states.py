"""What the linear-attention layers of a hybrid model remember of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class LinearStates:
    """By layer. Both are empty before the first token, and in a model with no such layers."""

    convolution: dict[int, torch.Tensor] = field(default_factory=dict)  # The last inputs: [rows, channels, width].
    recurrent: dict[int, torch.Tensor] = field(default_factory=dict)  # [rows, heads, key_dim, value_dim]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for states in (self.convolution, self.recurrent) for x in states.values())

    def fork(self) -> "LinearStates":
        """Transformers updates the small convolution states in place. The recurrent ones are only ever replaced."""
        return LinearStates({layer: x.clone() for layer, x in self.convolution.items()}, dict(self.recurrent))

    def select(self, rows: Sequence[int]) -> "LinearStates":
        both = (self.convolution, self.recurrent)
        return LinearStates(*({layer: x[list(rows)] for layer, x in states.items()} for states in both))

"""What the linear-attention layers of a hybrid model remember of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class LinearStates:
    """By layer. All are empty before the first token, and in a model with no such layers."""

    convolution: dict[int, torch.Tensor] = field(default_factory=dict)  # The last inputs: [rows, channels, width].
    recurrent: dict[int, torch.Tensor] = field(default_factory=dict)  # [rows, heads, key_dim, value_dim]
    # Only after a forward pass over a draft: the states before each of its last tokens.
    earlier_convolution: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    earlier_recurrent: dict[int, list[torch.Tensor]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for states in (self.convolution, self.recurrent) for x in states.values())

    def fork(self) -> "LinearStates":
        """Transformers updates the small convolution states in place. The recurrent ones are only ever replaced."""
        return LinearStates({layer: x.clone() for layer, x in self.convolution.items()}, dict(self.recurrent))

    def select(self, rows: Sequence[int]) -> "LinearStates":
        both = (self.convolution, self.recurrent)
        convolution, recurrent = ({layer: x[list(rows)] for layer, x in states.items()} for states in both)
        return LinearStates(convolution, recurrent)

    def before_last(self, tokens: int) -> "LinearStates":
        if tokens == 0:
            return LinearStates(self.convolution, self.recurrent)
        if any(len(self.earlier_recurrent.get(layer, ())) < tokens for layer in self.recurrent):
            raise ValueError("a recurrent state cannot be cropped; keep a copy.deepcopy of the cache to go back to")
        both = (self.earlier_convolution, self.earlier_recurrent)
        convolution, recurrent = ({layer: xs[-tokens] for layer, xs in states.items()} for states in both)
        return LinearStates(convolution, recurrent)

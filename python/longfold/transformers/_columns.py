"""The columns that one forward pass adds, as the ragged batch that Longfold takes: one call a layer serves all rows."""

import torch


class NewColumns:
    def __init__(self, width: int, counts: list[int], token_ids: torch.Tensor | None) -> None:
        """The last `counts[i]` of the `width` columns of row i are tokens, and those before them padding."""
        self.counts = counts
        self._width = width
        self._is_token = None if min(counts) == width else torch.arange(width, 0, -1) <= torch.tensor(counts)[:, None]
        self.is_decoding = width == 1 and self._is_token is None  # Then each operation on a tensor counts.
        self.token_ids = None if token_ids is None else self._without_padding(token_ids).tolist()

    def pack(self, x: torch.Tensor) -> torch.Tensor:
        """From [rows, heads, columns, dim] to [tokens, heads, dim]. Only padding makes it a copy."""
        return x.squeeze(2) if self.is_decoding else self._without_padding(x.transpose(1, 2))

    def unpack(self, out: torch.Tensor) -> torch.Tensor:
        """From [tokens, heads, dim] to [rows, columns, heads, dim], with zeros for the padding."""
        if self.is_decoding:
            return out.unsqueeze(1)
        shape = len(self.counts), self._width, *out.shape[1:]
        return out.view(shape) if self._is_token is None else out.new_zeros(shape).index_put_((self._is_token,), out)

    def _without_padding(self, x: torch.Tensor) -> torch.Tensor:
        return x.flatten(0, 1) if self._is_token is None else x[self._is_token]

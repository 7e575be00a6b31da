"""The columns that one forward pass adds, as the ragged batch that Longfold takes: one call a layer serves all rows."""

import torch

from longfold.transformers._marks import UNKNOWN

# In order, each column of a row at which position less column changes, with what that offset was before.
Jumps = tuple[tuple[int, int], ...]


class NewColumns:
    """What the host knows of them. A GPU is waited for once, to read it all."""

    def __init__(
        self, held: int, token_ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None
    ) -> None:
        """They follow `held` columns. `token_ids` are [rows, columns], and `mask` covers the held columns too."""
        self._held, (rows, self.width) = held, token_ids.shape
        self.token_ids, mask_summary, positions = _on_host(
            token_ids, _summary(mask, rows, held + self.width), positions
        )
        *visible, has_holes = [held + self.width] * rows + [0] if mask_summary is None else mask_summary.tolist()
        if has_holes:
            raise ValueError(
                "attention_mask hides a token that follows a visible one, but Longfold serves left padding only; "
                'set padding_side="left" on the tokenizer'
            )
        self.padding = [held + self.width - count for count in visible]  # Of each whole row.
        self.counts = [min(count, self.width) for count in visible]  # Each row's last columns, which are tokens.
        self._is_token = None
        if min(self.counts) < self.width:
            self._is_token = torch.arange(self.width, 0, -1) <= torch.tensor(self.counts)[:, None]
        self.is_decoding = self.width == 1 and self._is_token is None  # Then each operation on a tensor counts.
        packed_ids = self._without_padding(self.token_ids).tolist()
        self.packed_ids: list[int] = packed_ids if min(packed_ids, default=0) >= 0 else []  # None, if any is a mark.
        # [axes, rows, columns]. A multimodal model has three axes, and may put one for its masks before them.
        self.positions = None if positions is None else positions.view(-1, *positions.shape[-2:])[-3:]

    def edge_positions(self, column: int) -> list[int] | None:
        """Of each row, the furthest on any axis."""
        if self.positions is None:
            return None
        return self.positions[:, :, column].amax(dim=0).expand(len(self.counts)).tolist()

    def reach(self) -> int:
        """The length of the text, as a RoPE takes it: one more than the furthest position."""
        return self._held + self.width if self.positions is None else int(self.positions.max()) + 1

    def jumps(self, offsets: list[int]) -> list[Jumps]:
        """Those among the new columns. `offsets` are the rows' own before them."""
        if self.positions is None:
            return [()] * len(offsets)
        columns = self._held + torch.arange(self.width)
        own = self.positions.amax(dim=0).expand_as(self.token_ids) - columns
        before = torch.cat([torch.tensor(offsets)[:, None], own[:, :-1]], dim=1)
        is_jump = (own != before) & (columns > torch.tensor(self.padding)[:, None])
        return [
            tuple(zip(columns[where].tolist(), row[where].tolist(), strict=True))
            for row, where in zip(before, is_jump, strict=True)
        ]

    def marked_at(self, jumps: list[Jumps]) -> torch.Tensor:
        """The ids, with UNKNOWN at those of the rows' jumps that are among the new columns."""
        if self.positions is None or len(self.positions) > 1:  # With several axes, the pictures settle them.
            return self.token_ids
        places = [(row, at - self._held) for row, own in enumerate(jumps) for at, _ in own if at >= self._held]
        if not places:
            return self.token_ids
        return self.token_ids.index_put(torch.tensor(places).unbind(dim=1), torch.tensor(UNKNOWN))

    def has_packed_samples(self) -> bool:
        """Whether positions start again within a row."""
        if self.positions is None or len(self.positions) > 1 or self.width == 1:
            return False
        goes_back = self.positions[0].diff() <= 0
        return bool((goes_back if self._is_token is None else goes_back & self._is_token[:, :-1]).any())

    def pack(self, x: torch.Tensor) -> torch.Tensor:
        """From [rows, heads, columns, dim] to [tokens, heads, dim]. Only padding makes it a copy."""
        return x.squeeze(2) if self.is_decoding else self._without_padding(x.transpose(1, 2))

    def unpack(self, out: torch.Tensor) -> torch.Tensor:
        """From [tokens, heads, dim] to [rows, columns, heads, dim], with zeros for the padding."""
        if self.is_decoding:
            return out.unsqueeze(1)
        shape = len(self.counts), self.width, *out.shape[1:]
        return out.view(shape) if self._is_token is None else out.new_zeros(shape).index_put_((self._is_token,), out)

    def _without_padding(self, x: torch.Tensor) -> torch.Tensor:
        return x.flatten(0, 1) if self._is_token is None else x[self._is_token]


def _summary(mask: torch.Tensor | None, rows: int, columns: int) -> torch.Tensor | None:
    """How many columns of each row are visible, and last whether a hidden one follows a visible one."""
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        given = f"a {mask.ndim}-D one" if isinstance(mask, torch.Tensor) else f"a {type(mask).__name__}"
        raise ValueError(f"Longfold takes a 2-D attention_mask of [batch, tokens], not {given}")
    if mask.shape != (rows, columns):
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, but the cached and new tokens make {[rows, columns]}; "
            "for a prompt that does not continue the cached one, call cache.reset() first"
        )
    visible = mask.bool()
    return torch.cat([visible.sum(dim=1), (visible[:, :-1] > visible[:, 1:]).any().long().view(1)])


def _on_host(
    token_ids: torch.Tensor, mask_summary: torch.Tensor | None, positions: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Copies of them as int64, in one transfer."""
    given = [x for x in (token_ids, mask_summary, positions) if x is not None]
    joined = torch.cat([x.flatten().to(token_ids.device, torch.long) for x in given]).cpu()
    copies = joined.split_with_sizes([x.numel() for x in given])
    return (
        copies[0].view(token_ids.shape),
        None if mask_summary is None else copies[1],
        None if positions is None else copies[-1].view(positions.shape),
    )

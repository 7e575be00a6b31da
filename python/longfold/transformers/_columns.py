"""The columns that one forward pass adds, as the ragged batch that Longfold takes: one call a layer serves all rows."""

import copy
import itertools
from typing import TYPE_CHECKING

import torch

from longfold.transformers._marks import UNKNOWN

if TYPE_CHECKING:
    from longfold.transformers._contents import Contents

# In order, the index of each token of a row at which position less index changes, with what that offset was before.
Jumps = tuple[tuple[int, int], ...]


class NewColumns:
    """What the host knows of them. A GPU is waited for once, to read it all."""

    def __init__(
        self, before: "Contents", token_ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None
    ) -> None:
        """`token_ids` are [rows, columns], and `mask` covers the columns of `before` too."""
        held, (rows, self.width) = before.length, token_ids.shape
        visible = None if mask is None else mask != 0
        self.token_ids, summary, positions = _on_host(token_ids, _summary(before, visible), positions)
        if any(before.padding) if summary is None else summary[-1]:
            raise ValueError("attention_mask must mask the same cached tokens as it did when they were added")
        self.is_token = None if summary is None or summary[:-1].all() else summary[:-1].view(rows, -1).bool()
        self.counts: list[int] = [self.width] * rows if self.is_token is None else self.is_token.sum(dim=1).tolist()
        self._held = before.counts or [0] * rows  # The tokens that each row has already.
        self.padding = [held + self.width - old - new for old, new in zip(self._held, self.counts, strict=True)]
        self.mask = visible if any(self.padding) else None  # These two are of the whole rows.
        self.is_decoding = self.width == 1 and self.is_token is None  # Then each operation on a tensor counts.
        self.ids: list[int] = self._without_padding(self.token_ids).tolist()
        # [axes, rows, columns]. A multimodal model has several axes, and may put one for its masks before them.
        self._positions = None if positions is None else positions.view(-1, *positions.shape[-2:])[-3:]
        self.position_offsets = before.position_offsets or [0] * rows
        self._jumps: list[Jumps] = [()] * rows
        if self._positions is not None:
            self._follow_positions(before)

    @property
    def packed_ids(self) -> list[int]:
        """For the pages: none, if any is a mark."""
        return self.ids if min(self.ids, default=0) >= 0 else []

    @property
    def has_inner_padding(self) -> bool:
        """Whether some of it follows a token of its row."""
        if self.is_token is None:
            return False
        return bool((~self.is_token & (self.is_token.cumsum(dim=1) + torch.tensor(self._held)[:, None] > 0)).any())

    def reach(self) -> int:
        """The length of the text, as a RoPE takes it: one more than the furthest position."""
        return self._held[0] + self.width if self._positions is None else int(self._positions.max()) + 1

    def jumps_after(self, before: "Contents") -> list[Jumps]:
        return [old + new for old, new in zip(before.jumps or [()] * len(self.counts), self._jumps, strict=True)]

    def marked_ids(self) -> torch.Tensor:
        """The ids, with UNKNOWN where the positions jump. With several axes, the pictures settle those."""
        if not any(self._jumps) or (self._positions is not None and len(self._positions) > 1):
            return self.token_ids
        marked = self.token_ids.clone()
        for row, jumps in enumerate(self._jumps):
            marked[row, self.columns_of(row)[[index - self._held[row] for index, _ in jumps]]] = UNKNOWN
        return marked

    def columns_of(self, row: int) -> torch.Tensor:
        return torch.arange(self.width) if self.is_token is None else self.is_token[row].nonzero()[:, 0]

    def tokens_in_last(self, row: int, columns: int) -> int:
        return int((self.columns_of(row) >= self.width - columns).sum())

    def of_row(self, row: int, tokens: slice) -> "NewColumns":
        """As far as the layers ask, some tokens of one row without its padding."""
        own = copy.copy(self)
        own.token_ids = self.token_ids[row, self.columns_of(row)[tokens]][None]
        own.ids, own.width = own.token_ids[0].tolist(), own.token_ids.shape[1]
        own.counts, own.padding, own.is_token, own.is_decoding = [own.width], [self.padding[row]], None, own.width == 1
        return own

    def pack(self, x: torch.Tensor) -> torch.Tensor:
        """From [rows, heads, columns, dim] to [tokens, heads, dim]. Only padding makes it a copy."""
        return x.squeeze(2) if self.is_decoding else self._without_padding(x.transpose(1, 2))

    def unpack(self, out: torch.Tensor) -> torch.Tensor:
        """From [tokens, heads, dim] to [rows, columns, heads, dim], with zeros for the padding."""
        if self.is_decoding:
            return out.unsqueeze(1)
        shape = len(self.counts), self.width, *out.shape[1:]
        return out.view(shape) if self.is_token is None else out.new_zeros(shape).index_put_((self.is_token,), out)

    def _without_padding(self, x: torch.Tensor) -> torch.Tensor:
        return x.flatten(0, 1) if self.is_token is None else x[self.is_token]

    def _follow_positions(self, before: "Contents") -> None:
        """Finds each row's jumps and its last offset, and refuses positions that go back."""
        assert self._positions is not None
        has_axes = len(self._positions) > 1
        packed = self._without_padding(self._positions.amax(dim=0).expand_as(self.token_ids))
        offsets = self.position_offsets = list(self.position_offsets)
        if self.is_decoding and packed.tolist() == list(map(int.__add__, self._held, offsets)):
            return
        ends = itertools.pairwise(itertools.accumulate(self.counts, initial=0))
        for row, (held, (start, end)) in enumerate(zip(self._held, ends, strict=True)):
            if start == end:
                continue
            own = packed[start:end] - torch.arange(held, held + end - start)
            if not has_axes and (own.diff() < 0).any():
                raise ValueError(
                    "position_ids start again within a row, but Longfold's cache does not serve packed samples"
                )
            if held and own[0] < offsets[row] and not (has_axes and before.row_ids(row)[-1] < UNKNOWN):
                raise ValueError(
                    f"row {row} of the input starts at position {packed[start]}, but its cached tokens end at "
                    f"{held + offsets[row] - 1}; for a prompt that does not continue the cached one, call "
                    "cache.reset() first"
                )
            previous = torch.cat([torch.tensor([offsets[row]]) if held else own[:1], own[:-1]])
            places = (own != previous).nonzero()[:, 0]
            self._jumps[row] = tuple(zip((places + held).tolist(), previous[places].tolist(), strict=True))
            offsets[row] = int(own[-1])


def require_fit(before: "Contents", rows: int, width: int, mask: object) -> None:
    """Of the shapes of a pass."""
    if before.length and rows != len(before.rows):
        raise ValueError(
            f"the cache holds {len(before.rows)} sequences, but the input has {rows}; "
            "use cache.batch_repeat_interleave() to widen it, or cache.reset() to start again"
        )
    if mask is None:
        return
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        given = f"a {mask.ndim}-D one" if isinstance(mask, torch.Tensor) else f"a {type(mask).__name__}"
        raise ValueError(f"Longfold takes a 2-D attention_mask of [batch, tokens], not {given}")
    if mask.shape != (rows, columns := before.length + width):
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, but the cached and new tokens make {[rows, columns]}; "
            "for a prompt that does not continue the cached one, call cache.reset() first"
        )


def _summary(before: "Contents", visible: torch.Tensor | None) -> torch.Tensor | None:
    """The mask of the new columns, and last whether that of the cached ones has changed."""
    if visible is None:
        return None
    cached = visible[:, : before.length]
    differs = ~cached if before.mask is None else cached != before.mask.to(visible.device)
    return torch.cat([visible[:, before.length :].flatten(), differs.any().view(1)])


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

"""Exact copies of a row's newest tokens, kept until there are enough of them to measure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

Name: TypeAlias = tuple[str, int]  # "q", "k" or "v", and a layer.


@dataclass(frozen=True)
class Piece:
    """The tokens of one forward pass. Tensors of one kind are stacked, so that a decoding step copies few times."""

    token_ids: list[int]
    stacks: dict[tuple[Name, ...], torch.Tensor]  # [names, tokens, heads, dim]

    @classmethod
    def copy_of(cls, token_ids: list[int], tensors: Mapping[Name, torch.Tensor], tokens: slice) -> "Piece":
        """Takes `tokens` from each of the tensors, which are [tokens, heads, dim]."""
        kinds: defaultdict[object, list[Name]] = defaultdict(list)
        for name, x in tensors.items():
            kinds[name[0], x.shape, x.device].append(name)
        stacks = {tuple(names): torch.stack([tensors[name] for name in names]) for names in kinds.values()}
        if any(x.shape[1] > len(token_ids) for x in stacks.values()):
            stacks = {names: x[:, tokens].clone() for names, x in stacks.items()}
        return cls(token_ids, stacks)


@dataclass(frozen=True)
class Backlog:
    """Every piece has keys and values. Only the last ones need to have queries."""

    pieces: tuple[Piece, ...] = ()
    tokens: int = 0

    def extended(self, piece: Piece) -> "Backlog":
        return Backlog((*self.pieces, piece), self.tokens + len(piece.token_ids))

    def without_last(self, count: int) -> "Backlog":
        if count >= self.tokens:
            return Backlog()
        pieces, left = list(self.pieces), count
        while left:
            last = pieces.pop()
            if len(last.token_ids) > left:
                pieces.append(Piece(last.token_ids[:-left], {names: x[:, :-left] for names, x in last.stacks.items()}))
            left = max(left - len(last.token_ids), 0)
        return Backlog(tuple(pieces), self.tokens - count)

    def token_ids(self) -> list[int]:
        return [token for piece in self.pieces for token in piece.token_ids]

    def tensors(self) -> dict[Name, torch.Tensor]:
        """Each is [tokens, heads, dim]."""
        parts: defaultdict[tuple[Name, ...], list[torch.Tensor]] = defaultdict(list)
        for piece in self.pieces:
            for names, x in piece.stacks.items():
                parts[names].append(x)
        return {name: x for names, each in parts.items() for name, x in zip(names, joined(each, 1), strict=True)}


def joined(parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """On the device and in the type of the last part, since a model can be moved or cast between passes."""
    return parts[0] if len(parts) == 1 else torch.cat([x.to(parts[-1]) for x in parts], dim)

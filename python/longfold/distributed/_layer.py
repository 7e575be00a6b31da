"""One rank's part of one layer of a sequence."""

from dataclasses import dataclass, replace
from typing import Any

import torch

import longfold as lf
from longfold._formats import PAGE_TOKENS, Tiers
from longfold.distributed._ranks import Ranks

Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Layout:
    """What a layer's sequences share."""

    pages: lf.Cache  # Of one layer, which compresses each page at once.
    ranks: Ranks
    tiers: Tiers
    exact_types: tuple[torch.dtype, torch.dtype]
    token_shapes: tuple[tuple[int, int], tuple[int, int]]

    @property
    def prefix_tokens(self) -> int:
        return self.tiers.compressed(0).start


@dataclass(frozen=True, eq=False)
class Shard:
    """Cold page i lies on rank i modulo their number. Every rank has the exact tokens, which are few.

    The pages are those that one process would make. A shard never changes, so a call that fails leaves no trace.
    """

    layout: Layout
    cold: lf.Sequence
    exact: Pair  # Keys and values of the prefix, then of the hot tier.
    page_tokens: tuple[int, ...] = ()  # Of every rank's cold pages.
    cold_tokens: int = 0

    @classmethod
    def empty(cls, layout: Layout) -> "Shard":
        keys, values = (
            torch.empty(0, *shape, dtype=dtype)
            for shape, dtype in zip(layout.token_shapes, layout.exact_types, strict=True)
        )
        return cls(layout, layout.pages.sequence(), (keys, values))

    @property
    def length(self) -> int:
        return self.cold_tokens + len(self.exact[0])

    @property
    def hot_tokens(self) -> int:
        return max(len(self.exact[0]) - self.layout.prefix_tokens, 0)

    def appended(self, k: torch.Tensor, v: torch.Tensor) -> "Shard":
        layout, ranks, start = self.layout, self.layout.ranks, self.layout.prefix_tokens
        keys, values = (
            torch.cat([old.to(new.device), new]) for old, new in zip(self.exact, self._rounded(k, v), strict=True)
        )
        pages = max(len(keys) - start - layout.tiers.hot_tokens, 0) // PAGE_TOKENS
        if pages == 0:
            return replace(self, exact=(keys, values))
        end = start + pages * PAGE_TOKENS
        own = slice((ranks.rank - len(self.page_tokens)) % ranks.count, None, ranks.count)
        cold = self.cold.fork()
        cold.append(0, *(x[start:end].unflatten(0, (pages, PAGE_TOKENS))[own].flatten(0, 1) for x in (keys, values)))
        keys, values = (torch.cat([x[:start], x[end:]]) for x in (keys, values))
        return Shard(
            layout, cold, (keys, values), self.page_tokens + (PAGE_TOKENS,) * pages, self.cold_tokens + end - start
        )

    def truncated(self, length: int) -> "Shard":
        ranks, start = self.layout.ranks, self.layout.prefix_tokens
        cold_tokens = min(max(length - start, 0), self.cold_tokens)
        exact = self.exact[0][: length - cold_tokens], self.exact[1][: length - cold_tokens]
        if cold_tokens == self.cold_tokens:
            return replace(self, exact=exact)
        page_tokens: list[int] = []
        left = cold_tokens
        while left > 0:
            page_tokens.append(min(self.page_tokens[len(page_tokens)], left))
            left -= page_tokens[-1]
        cold = self.cold.fork()
        cold.truncate(sum(page_tokens[ranks.rank :: ranks.count]))
        return Shard(self.layout, cold, exact, tuple(page_tokens), cold_tokens)

    def attend_exact(self, q: torch.Tensor, chunk: Pair | None, scores: dict[str, Any]) -> Pair:
        """Over the exact tokens and the chunk. This part has the sink logits."""
        keys, values = self.exact
        if chunk:
            keys, values = (torch.cat([old.to(new), new]) for old, new in zip(self.exact, chunk, strict=True))
        result: Pair = lf.attention(q, keys, values, layout="shd", causal=True, return_lse=True, **scores)
        return result

    def attend_cold(self, q: torch.Tensor, scores: dict[str, Any]) -> Pair:
        result: Pair = self.cold.attend(0, q, causal=False, return_lse=True, **scores | {"sink_logits": None})
        return result

    def _rounded(self, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        rounded = []
        for name, x, shape, dtype in zip("kv", (k, v), self.layout.token_shapes, self.layout.exact_types, strict=True):
            if not isinstance(x, torch.Tensor) or not x.is_floating_point():
                raise TypeError(f"a sharded cache takes PyTorch's tensors of floats, but {name} is not one")
            if x.shape != (len(k), *shape):
                raise ValueError(f"{name} has the shape {list(x.shape)}, but the cache takes {[len(k), *shape]}")
            rounded.append(x.detach().to(dtype))
            if not rounded[-1].isfinite().all():
                raise ValueError(f"{name} holds NaN, inf or a value beyond the range of {dtype}")
        return rounded

"""Pages for layers whose heads differ, or that attend in chunks, with the verbs of `lf.Cache` that a batch uses.

Each kind of layer has an `lf.Cache` of its own, in which the other layers stay empty. A row has a sequence in each, and
in one with chunks a sequence for each chunk, so that its queries need no mask.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch

import longfold as lf
from longfold._cache import LayerStep, Scores

PartKey: TypeAlias = tuple[int, int]  # A kind of layer, and a chunk. Without chunks, that is 0.


class MixedCache:
    def __init__(self, caches: list[lf.Cache], chunks: list[int | None], kinds: dict[int, int], rollback: int) -> None:
        """The lists have an entry for each kind, and `kinds` one for each layer that stores keys.

        A chunk is kept until `rollback` tokens have followed it.
        """
        self.caches, self.chunks, self.kinds, self.rollback = caches, chunks, kinds, rollback
        self.last_layers = {kind: layer for layer, kind in sorted(kinds.items())}

    def sequence(self) -> "MixedSequence":
        return MixedSequence(self, {(kind, 0): cache.sequence() for kind, cache in enumerate(self.caches)})

    @property
    def most_parts(self) -> int:
        """Of one row."""
        return sum(self.rollback // size + 3 if size else 1 for size in self.chunks)

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches)

    @property
    def reserved_bytes(self) -> int:
        return sum(cache.reserved_bytes for cache in self.caches)

    def max_bytes(self, layer: int) -> int | None:
        return self.caches[self.kinds[layer]].max_bytes(layer)

    def device(self, layer: int) -> lf.Device:
        return self.caches[self.kinds[layer]].device(layer)

    def check(self) -> None:
        for cache in self.caches:
            cache.check()

    def append(self, layer: int, rows: list["MixedSequence"], k: Any, v: Any, *, counts: list[int], **ids: Any) -> None:
        parts, counts = self._parts(layer, rows, counts)
        self.caches[self.kinds[layer]].append(layer, parts, k, v, counts=counts, **ids)

    def attend(self, layer: int, rows: list["MixedSequence"], q: Any, **options: Any) -> Any:
        """In a layer without chunks."""
        return self.caches[self.kinds[layer]].attend(layer, [row.part(layer) for row in rows], q, **options)

    def _prepare_steps(self, rows: list["MixedSequence"], counts: list[int], token_ids: list[int]) -> LayerStep:
        def step_layer(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> Any:
            kind = self.kinds[layer]
            out = self.caches[kind]._prepare_steps(*self._parts(layer, rows, counts), token_ids)(layer, q, k, v, scores)
            if self.chunks[kind] and layer == self.last_layers[kind]:
                for row in rows:
                    row.drop_old_chunks(layer)
            return out

        return step_layer

    def _parts(
        self, layer: int, rows: Sequence["MixedSequence"], counts: list[int]
    ) -> tuple[list[lf.Sequence], list[int]]:
        shares = [share for row, count in zip(rows, counts, strict=True) for share in row.shares(layer, count)]
        return [part for part, _ in shares], [count for _, count in shares]


class MixedSequence:
    def __init__(self, cache: MixedCache, parts: dict[PartKey, lf.Sequence]) -> None:
        self.cache, self.parts = cache, parts

    def part(self, layer: int) -> lf.Sequence:
        """Of a layer without chunks."""
        return self.parts[self.cache.kinds[layer], 0]

    def length(self, layer: int) -> int:
        kind = self.cache.kinds[layer]
        chunk, size = self._chunks(kind), self.cache.chunks[kind] or 0
        return chunk[0] * size + sum(self.parts[kind, index].length(layer) for index in chunk)

    def shares(self, layer: int, count: int) -> Iterator[tuple[lf.Sequence, int]]:
        """The sequences that take the layer's next `count` tokens, and how many each takes."""
        kind = self.cache.kinds[layer]
        if (size := self.cache.chunks[kind]) is None:
            yield self.parts[kind, 0], count
            return
        start = self.length(layer)
        edges = {start, *range(start + -start % size, start + count, size), start + count}
        for low, high in itertools.pairwise(sorted(edges)):
            if (key := (kind, low // size)) not in self.parts:
                self.parts[key] = self.cache.caches[kind].sequence()
            yield self.parts[key], high - low

    def drop_old_chunks(self, layer: int) -> None:
        kind = self.cache.kinds[layer]
        first = (self.length(layer) - self.cache.rollback) // (self.cache.chunks[kind] or 1)
        self.parts = {key: part for key, part in self.parts.items() if key[0] != kind or key[1] >= first}

    def append(self, layer: int, *arguments: Any, **options: Any) -> None:
        self.part(layer).append(layer, *arguments, **options)

    def attend(self, layer: int, *arguments: Any, **options: Any) -> Any:
        return self.part(layer).attend(layer, *arguments, **options)

    def fork(self) -> "MixedSequence":
        return MixedSequence(self.cache, {key: part.fork() for key, part in self.parts.items()})

    def reserve(self, steps: int) -> None:
        for part in self.parts.values():
            part.reserve(steps)

    def truncate(self, length: int) -> None:
        """If a window refuses, other layers may have gone back already."""
        if length == 0:
            self.parts = self.cache.sequence().parts
            return
        for kind, size in enumerate(self.cache.chunks):
            if size and length < self._chunks(kind)[0] * size:
                raise ValueError(f"truncate: going back to {length} tokens needs a chunk of keys that has been dropped")
        layers = self.cache.kinds
        for (kind, index), part in list(self.parts.items()):
            kept = length - index * (self.cache.chunks[kind] or 0)
            if kept < 0:
                del self.parts[kind, index]
            else:
                part.truncate(min(kept, max(part.length(layer) for layer in layers if layers[layer] == kind)))

    def _chunks(self, kind: int) -> list[int]:
        return sorted(index for own, index in self.parts if own == kind)

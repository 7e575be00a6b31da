"""All that `enable` settles about a cache, from which its pages can be made."""

import functools
from dataclasses import dataclass, replace
from typing import Any, cast

import longfold as lf
from longfold import distributed
from longfold._formats import EXACT_FORMATS, PAGE_TOKENS, Formats, Tiers
from longfold.transformers._geometry import Geometry
from longfold.transformers._mixed import MixedCache


@dataclass(frozen=True)
class Capacity:
    tokens: int  # Of each row.
    rows: int


@dataclass(frozen=True)
class Recipe:
    """The tuples have an entry for each layer."""

    geometry: Geometry
    formats: tuple[Formats, ...]
    ropes: tuple[lf.Rope | None, ...]
    devices: tuple[lf.Device | str, ...]
    dtype: str
    tiers: Tiers
    seed: int
    capacity: Capacity | None = None
    group: Any = None  # Of the ranks that share out the pages.
    cuda_graphs: bool | None = None  # None: wherever they give the same results.

    def make_pages(self) -> lf.Cache:
        """It may be another class, which has as much of `lf.Cache` as a batch uses."""
        heads = self.geometry.heads
        by_layer = {layer: (x.count, x.key_dim, x.value_dim, x.chunk) for layer, x in enumerate(heads) if x}
        kinds = list(dict.fromkeys(by_layer.values()))
        if len(kinds) == 1 and not self.geometry.has_chunks:
            return self._pages_of(list(by_layer))
        if self.group is not None:
            raise ValueError("a sharded cache does not serve chunked attention, or heads that differ by layer")
        caches = [self._pages_of([layer for layer in by_layer if by_layer[layer] == kind]) for kind in kinds]
        indices = {layer: kinds.index(kind) for layer, kind in by_layer.items()}
        rollback = max(self.tiers.hot_tokens, PAGE_TOKENS)
        return cast(lf.Cache, MixedCache(caches, [chunk for *_, chunk in kinds], indices, rollback))

    def _pages_of(self, layers: list[int]) -> lf.Cache:
        """For these layers, which have the same heads."""
        heads = self.geometry.heads[layers[0]]
        assert heads is not None
        shape = self.geometry.layers, heads.count, heads.key_dim
        options: dict[str, Any] = {
            "value_dim": heads.value_dim,
            "window": self.geometry.windows,
            "keys": [formats.keys for formats in self.formats],
            "values": [formats.values for formats in self.formats],
            "device": self.devices,
            "dtype": self.dtype,
            "seed": self.seed,
            **vars(self.tiers),
        }
        if self.group is not None:
            return cast(lf.Cache, distributed.Cache(*shape, group=self.group, **options))
        if self.capacity:
            options |= {"max_tokens": self.capacity.tokens, "max_sequences": self.capacity.rows}
        ropes = [rope if layer in layers else None for layer, rope in enumerate(self.ropes)]
        return lf.Cache(*shape, rope=ropes, **options)

    def without_chunks(self) -> "Recipe":
        heads = tuple(each and replace(each, chunk=None) for each in self.geometry.heads)
        return replace(self, geometry=replace(self.geometry, heads=heads))

    def variants_of(self, layer: int, formats: list[Formats]) -> "Recipe":
        """A recipe whose layers are all like this one, each in other formats."""
        count = len(formats)
        return replace(
            self,
            geometry=Geometry((self.geometry.heads[layer],) * count),
            formats=tuple(formats),
            ropes=(self.ropes[layer],) * count,
            devices=(self.devices[layer],) * count,
        )

    @property
    def exact_format(self) -> str:
        return "f16" if self.dtype == "f16" else "bf16"

    @property
    def first_compression(self) -> int:
        """The length at which a row first holds a compressed page."""
        return self.tiers.compressed(0).start + PAGE_TOKENS + self.tiers.hot_tokens

    @functools.cached_property
    def lossy_layers(self) -> frozenset[int]:
        return frozenset(filter(self.compresses_what_it_sees, self.geometry.paged_layers))

    def compresses_what_it_sees(self, layer: int) -> bool:
        window, formats = self.geometry.windows[layer], self.formats[layer]
        is_exact = formats.keys in EXACT_FORMATS and formats.values in EXACT_FORMATS
        return not is_exact and (window is None or window > self.tiers.hot_tokens)

"""All that `enable` settles about a cache, from which its pages can be made."""

import functools
from dataclasses import dataclass, replace
from typing import Any, cast

import longfold as lf
from longfold import distributed
from longfold._formats import EXACT_FORMATS, PAGE_TOKENS, Formats, Tiers
from longfold.transformers._geometry import Geometry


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
        shape = self.geometry.layers, self.geometry.kv_heads, self.geometry.head_dim
        options: dict[str, Any] = {
            "window": self.geometry.windows,
            "keys": [formats.keys for formats in self.formats],
            "values": [formats.values for formats in self.formats],
            "device": self.devices,
            "dtype": self.dtype,
            "seed": self.seed,
            **vars(self.tiers),
        }
        if self.group is not None:
            return cast(lf.Cache, distributed.Cache(*shape, group=self.group, **options))  # As far as a batch uses it.
        if self.capacity:
            options |= {"max_tokens": self.capacity.tokens, "max_sequences": self.capacity.rows}
        return lf.Cache(*shape, rope=self.ropes, **options)

    def variants_of(self, layer: int, formats: list[Formats]) -> "Recipe":
        """A recipe whose layers are all like this one, each in other formats."""
        geometry, count = self.geometry, len(formats)
        return replace(
            self,
            geometry=Geometry(geometry.kv_heads, geometry.head_dim, (geometry.windows[layer],) * count),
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
        return frozenset(filter(self.compresses_what_it_sees, range(self.geometry.layers)))

    def compresses_what_it_sees(self, layer: int) -> bool:
        window, formats = self.geometry.windows[layer], self.formats[layer]
        is_exact = formats.keys in EXACT_FORMATS and formats.values in EXACT_FORMATS
        return not is_exact and (window is None or window > self.tiers.hot_tokens)

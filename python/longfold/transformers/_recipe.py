"""All that `enable` settles about a cache, from which its pages can be made."""

import functools
from dataclasses import dataclass, replace
from typing import Any, cast

import longfold as lf
from longfold import distributed
from longfold._device import device_id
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
        by_layer = {layer: (x.count, x.key_dim, self._value_dim(layer), x.chunk) for layer, x in enumerate(heads) if x}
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
        # The other layers stay empty, and need not have options that suit a latent.
        alike = [layers[0] if layers[0] in self.latent_layers and x not in layers else x for x in range(shape[0])]
        options: dict[str, Any] = {
            "value_dim": self._value_dim(layers[0]),
            "window": self.geometry.windows,
            "keys": [self.formats[layer].keys for layer in alike],
            "values": [self.formats[layer].values for layer in alike],
            "device": [self.devices[layer] for layer in alike],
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

    def _value_dim(self, layer: int) -> int:
        heads = self.geometry.heads[layer]
        return 0 if heads is None or layer in self.latent_layers else heads.value_dim

    @functools.cached_property
    def latent_layers(self) -> frozenset[int]:
        """Those whose pages hold a latent once, as both key and value. Any other holds its values a second time."""

        def is_served(layer: int) -> bool:
            formats, is_on_webgpu = self.formats[layer], device_id(self.devices[layer]).startswith("webgpu")
            is_plain = formats.keys == formats.values and not formats.has_basis and "qjl" not in formats.keys
            return is_plain and not is_on_webgpu and self.group is None

        return frozenset(x for x, heads in enumerate(self.geometry.heads) if heads and heads.is_latent and is_served(x))

    def plain(self) -> "Recipe":
        """A recipe whose layers take keys and values in one sequence, without chunks or latents."""
        heads = tuple(each and replace(each, chunk=None, is_latent=False) for each in self.geometry.heads)
        return replace(self, geometry=replace(self.geometry, heads=heads))

    def variants_of(self, layer: int, formats: list[Formats]) -> "Recipe":
        """A recipe whose layers are all like this one, each in other formats."""
        count = len(formats)
        return replace(
            self,
            geometry=Geometry((self.plain().geometry.heads[layer],) * count),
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

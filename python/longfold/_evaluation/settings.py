"""The caches that can be compared, as the command line names them. Needs no PyTorch."""

import re
from dataclasses import dataclass, replace
from importlib.util import find_spec

from longfold._formats import PAGE_TOKENS, Formats

_GGUF_BLOCK = 32
_OUTLIER_FACTORS = [2**power for power in range(1, 11)]


@dataclass(frozen=True)
class LayerFormats:
    """The formats of a whole model: a base, and others for chosen layers."""

    base: Formats
    exceptions: tuple[tuple[Formats, tuple[int, ...]], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "LayerFormats":
        """Read FORMATS, followed by any number of +FORMATS@LAYER:LAYER."""
        base, *rest = text.strip().split("+")
        exceptions = []
        for part in rest:
            if not (match := re.fullmatch(r"(.*)@([0-9]+(?::[0-9]+)*)", part)):
                raise ValueError(f"expected +FORMAT@LAYERS, as in tq3+int8@0:17, not {'+' + part!r}")
            exceptions.append((Formats.parse(match[1]), tuple(map(int, match[2].split(":")))))
        named = [layer for _, layers in exceptions for layer in layers]
        if len(set(named)) < len(named):
            raise ValueError(f"{text!r} names a layer twice")
        return cls(Formats.parse(base), tuple(exceptions))

    def per_layer(self, count: int) -> list[Formats]:
        chosen = {layer: formats for formats, layers in self.exceptions for layer in layers}
        if max(chosen, default=0) >= count:
            raise ValueError(f"{self} names layer {max(chosen)}, but the model's layers are 0 to {count - 1}")
        return [chosen.get(layer, self.base) for layer in range(count)]

    def __str__(self) -> str:
        exceptions = (f"+{formats}@{':'.join(map(str, layers))}" for formats, layers in self.exceptions)
        return f"{self.base}{''.join(exceptions)}"


@dataclass(frozen=True)
class Outliers:
    """RoPE pairs that are multiplied by `factor` in every key, and divided by it in every query.

    With no `pairs`, each pair draws a power of two of its own, between `factor` and its inverse.
    """

    pairs: tuple[int, ...]
    factor: float

    @classmethod
    def parse(cls, text: str) -> "Outliers":
        """Read PAIR:PAIRxFACTOR or PAIR:PAIR/DIVISOR, with any number of pairs, or randomxFACTOR."""
        if not (match := re.fullmatch(r"(?:([0-9]+(?::[0-9]+)*)([x/])|randomx)([0-9]+)", text.strip())):
            raise ValueError(f"expected RoPE pairs and a factor, as in 20x64, 5:20/8 or randomx64, not {text!r}")
        if (factor := int(match[3])) not in _OUTLIER_FACTORS:
            raise ValueError(f"the factor of outliers must be a power of two from 2 to 1,024, not {factor}")
        return cls(tuple(map(int, match[1].split(":"))) if match[1] else (), 1 / factor if match[2] == "/" else factor)

    def __str__(self) -> str:
        pairs = ":".join(map(str, self.pairs)) or "random"
        return f"{pairs}x{self.factor:g}" if self.factor > 1 else f"{pairs}/{1 / self.factor:g}"


@dataclass(frozen=True)
class Trial:
    """One row of Longfold's in a comparison."""

    formats: LayerFormats
    prefill_chunk_size: int | None = None  # If the model reads the prompt through this cache.
    outliers: Outliers | None = None


@dataclass(frozen=True)
class _Backend:
    module: str
    package: str
    axes: tuple[int, ...] = ()


_BACKENDS = {
    "gguf": _Backend("gguf", "gguf"),
    "quanto": _Backend("optimum.quanto", "optimum-quanto", axes=(0, -1)),
    "hqq": _Backend("hqq", "hqq", axes=(0, 1)),
}


@dataclass(frozen=True)
class Peer:
    """One of llama.cpp's block formats, or Transformers' `QuantizedCache` with one of its back ends."""

    name: str
    backend: str
    bits: int
    grouping: tuple[int, ...] = ()  # Of `QuantizedCache`: the key axis, the value axis and the group size.

    @classmethod
    def parse(cls, text: str) -> "Peer":
        """Read NAME or NAME:KEY_AXIS:VALUE_AXIS:GROUP_SIZE."""
        name, *numbers = text.strip().split(":")
        if name not in PEERS:
            raise ValueError(f"unknown peer {name!r}; the peers are {', '.join(PEERS)}")
        peer = PEERS[name]
        if not numbers:
            return peer
        if not (axes := _BACKENDS[peer.backend].axes):
            raise ValueError(f"the peer {name} has no settings")
        try:
            key_axis, value_axis, group_size = map(int, numbers)
        except ValueError:
            raise ValueError(f"expected {name} or {name}:KEY_AXIS:VALUE_AXIS:GROUP_SIZE, not {text!r}") from None
        if key_axis not in axes or value_axis not in axes:
            raise ValueError(f"the axes of {name} are {axes[0]} and {axes[1]}")
        if group_size < 2 or PAGE_TOKENS % group_size:
            raise ValueError(f"a peer's group size must be a power of two from 2 to {PAGE_TOKENS}, not {group_size}")
        return replace(peer, grouping=(key_axis, value_axis, group_size))

    def missing_package(self) -> str | None:
        """The package to install before this peer can run, if any."""
        backend = _BACKENDS[self.backend]
        try:
            return None if find_spec(backend.module) else backend.package
        except ModuleNotFoundError:  # Raised when the module's parent is missing too.
            return backend.package

    def check_model(self, head_dim: int, *, has_windows: bool) -> None:
        if has_windows:
            raise ValueError(f"the peer {self} is not measured on a model with sliding windows")
        if self.backend == "gguf" and head_dim % _GGUF_BLOCK:
            raise ValueError(f"the peer {self} needs a head size that is a multiple of {_GGUF_BLOCK}, not {head_dim}")

    def __str__(self) -> str:
        return self.name if self == PEERS[self.name] else ":".join(map(str, (self.name, *self.grouping)))


# Of the axes, these give the least KL divergence (docs/quality.md).
PEERS = {
    peer.name: peer
    for peer in (
        Peer("q8_0", "gguf", 8),
        Peer("q4_0", "gguf", 4),
        Peer("quanto4", "quanto", 4, (-1, 0, 64)),
        Peer("quanto2", "quanto", 2, (-1, 0, 64)),
        Peer("hqq4", "hqq", 4, (0, 1, 64)),
        Peer("hqq2", "hqq", 2, (0, 1, 64)),
    )
}

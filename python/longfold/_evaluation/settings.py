"""The caches that can be compared, as the command line names them. Needs no PyTorch."""

from dataclasses import dataclass
from importlib.util import find_spec

import longfold as lf

PAGE_TOKENS = 64


@dataclass(frozen=True)
class Formats:
    keys: str
    values: str

    @classmethod
    def parse(cls, text: str) -> "Formats":
        """Read FORMAT or KEYS/VALUES."""
        keys, slash, values = text.strip().partition("/")
        formats = cls(keys, values if slash else keys)
        for name in (formats.keys, formats.values):
            if name not in lf.FORMATS:
                raise ValueError(f"unknown format {name!r}; the formats are {', '.join(lf.FORMATS)}")
        return formats

    def __str__(self) -> str:
        return self.keys if self.keys == self.values else f"{self.keys}/{self.values}"


@dataclass(frozen=True)
class Tiers:
    """Which tokens stay exact."""

    hot_tokens: int = 128
    exact_prefix: int = 4

    def compressed(self, length: int) -> range:
        """The positions that a Longfold sequence of `length` tokens holds compressed."""
        pages = max(length - self.exact_prefix - self.hot_tokens, 0) // PAGE_TOKENS
        return range(self.exact_prefix, self.exact_prefix + pages * PAGE_TOKENS)


@dataclass(frozen=True)
class _Backend:
    module: str
    package: str
    axes: tuple[int, int]
    best: tuple[int, int, int]  # Key axis, value axis, group size: the least KL at 4.5 bits (docs/quality.md).


_BACKENDS = {
    "quanto": _Backend("optimum.quanto", "optimum-quanto", axes=(0, -1), best=(-1, 0, 64)),
    "hqq": _Backend("hqq", "hqq", axes=(0, 1), best=(0, 1, 64)),
}


@dataclass(frozen=True)
class Peer:
    """Settings of Transformers' 4-bit `QuantizedCache`."""

    backend: str
    key_axis: int
    value_axis: int
    group_size: int

    @classmethod
    def parse(cls, text: str) -> "Peer":
        """Read BACKEND or BACKEND,KEY_AXIS,VALUE_AXIS,GROUP_SIZE."""
        name, *numbers = text.split(",")
        if name not in _BACKENDS:
            raise ValueError(f"unknown peer {name!r}; the peers are {', '.join(_BACKENDS)}")
        backend = _BACKENDS[name]
        try:
            key_axis, value_axis, group_size = map(int, numbers) if numbers else backend.best
        except ValueError:
            raise ValueError(f"expected {name} or {name},KEY_AXIS,VALUE_AXIS,GROUP_SIZE, not {text!r}") from None
        if key_axis not in backend.axes or value_axis not in backend.axes:
            raise ValueError(f"the axes of {name} are {backend.axes[0]} and {backend.axes[1]}")
        if group_size < 2 or PAGE_TOKENS % group_size:
            raise ValueError(f"a peer's group size must be a power of two from 2 to {PAGE_TOKENS}, not {group_size}")
        return cls(name, key_axis, value_axis, group_size)

    def missing_package(self) -> str | None:
        """The package to install before this peer can run, if any."""
        backend = _BACKENDS[self.backend]
        try:
            return None if find_spec(backend.module) else backend.package
        except ModuleNotFoundError:  # Raised when the module's parent is missing too.
            return backend.package

    def __str__(self) -> str:
        return f"{self.backend},{self.key_axis},{self.value_axis},{self.group_size}"

"""The formats of a layer, and which tokens they apply to."""

from dataclasses import dataclass

from longfold._core import FORMATS

PAGE_TOKENS = 64
EXACT_FORMATS = ("f16", "bf16")


def known_format(name: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return name


@dataclass(frozen=True)
class Formats:
    keys: str
    values: str

    @classmethod
    def parse(cls, text: str) -> "Formats":
        """Read FORMAT or KEYS/VALUES."""
        keys, slash, values = text.strip().partition("/")
        return cls(known_format(keys), known_format(values if slash else keys))

    @property
    def has_basis(self) -> bool:
        return self.keys.startswith("basis-") or self.values.startswith("basis-")

    def __str__(self) -> str:
        return self.keys if self.keys == self.values else f"{self.keys}/{self.values}"


@dataclass(frozen=True)
class Tiers:
    """Which tokens stay exact."""

    hot_tokens: int = 128
    exact_prefix: int = 4

    def compressed(self, length: int) -> range:
        """The positions that a Longfold sequence of `length` tokens holds compressed."""
        start = self.exact_prefix + -self.exact_prefix % PAGE_TOKENS  # The prefix fills its last page.
        pages = max(length - start - self.hot_tokens, 0) // PAGE_TOKENS
        return range(start, start + pages * PAGE_TOKENS)

    def compressing_lengths(self, start: int, end: int) -> list[int]:
        """The lengths between `start` and `end`, without either, at which a growing sequence compresses a page."""
        first = self.compressed(0).start + PAGE_TOKENS + self.hot_tokens
        return [length for length in range(first, end, PAGE_TOKENS) if length > start]

    def least_cold_share(self, positions: range) -> float:
        """Each token at `positions` finds at least this share of the tokens before it compressed."""
        return min(len(self.compressed(position)) / position for position in positions)

"""The description of a rotary position embedding."""

from collections.abc import Iterable
from dataclasses import dataclass

from longfold import _core, _options


@dataclass(frozen=True, kw_only=True)
class Rope:
    """What has turned the keys: pair i of a key's dimensions, at position p, by the angle p * frequency i.

    Attributes:
        theta: Frequency i is theta ** (-2 * i / rotary_dim).
        rotary_dim: Only this many of the first dimensions turn. By default two for each of `frequencies`, or else all.
        interleaved: Pair i is dimensions 2i and 2i + 1, rather than i and i + rotary_dim / 2.
        frequencies: In radians a position, in place of those from `theta`. An array is kept as a tuple.
        attention_factor: It multiplies the dimensions that turn, as in YaRN.
    """

    theta: float = 10_000.0
    rotary_dim: int | None = None
    interleaved: bool = False
    frequencies: Iterable[float] | None = None
    attention_factor: float = 1.0

    def __post_init__(self) -> None:
        vars(self).update(
            theta=_options.number("theta", self.theta),
            rotary_dim=_options.optional_integer("rotary_dim", self.rotary_dim),
            interleaved=bool(self.interleaved),
            frequencies=tuple(_options.numbers("frequencies", self.frequencies)) or None,
            attention_factor=_options.number("attention_factor", self.attention_factor),
        )


def native_rope(rope: Rope | None) -> _core.Rope | None:
    if rope is None:
        return None
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a longfold.Rope, not {type(rope).__name__}")
    return _core.Rope(
        rope.theta, rope.rotary_dim, rope.interleaved, list(rope.frequencies or ()), rope.attention_factor
    )

"""Numbers of bytes, as people write them."""

import re
from fractions import Fraction

_UNITS = {"": 1} | {prefix: 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", 1)}


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?([kmgt]i?|)b?", text.strip().lower())
    if not match:
        raise ValueError(f"expected a size such as 2GB, 1.5GiB or 500000, not {text!r}")
    return int(Fraction(match[1]) * _UNITS[match[2]])


def format_bytes(count: int, *, round_up: bool = False) -> str:
    """For example, 52.4 MB. Units are powers of 1,000."""
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{(count + -count % (size // 10) if round_up else count) / size:.1f} {unit}"
    return f"{count} B"

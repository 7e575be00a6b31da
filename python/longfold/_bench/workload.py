"""What every work of the benchmark shares."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

# Calls rotate over this much memory, so that no cache of the processor holds what they read.
_ROTATION_BYTES = 512 * 2**20
_MAX_COPIES = 256


class WrongResultError(Exception):
    """A contestant's result is wrong, so its time means nothing."""


@dataclass(frozen=True)
class Shape:
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int


def copies_to_rotate(bytes_each: int, at_least: int = 2) -> int:
    if bytes_each >= 2 * _ROTATION_BYTES:
        return 1
    return min(max(at_least, math.ceil(_ROTATION_BYTES / bytes_each)), _MAX_COPIES)

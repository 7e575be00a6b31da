"""The data that every contestant gets, and the float64 answer that each is checked against."""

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


@dataclass(frozen=True)
class Workload:
    """One decode step, as [tokens, heads, dim] float16."""

    q: Floats
    k: Floats
    v: Floats


def make_workload(shape: Shape) -> Workload:
    random = np.random.default_rng(0)

    def normal(tokens: int, heads: int) -> Floats:
        return random.standard_normal((tokens, heads, shape.head_dim), np.float32).astype(np.float16)

    return Workload(normal(1, shape.heads), normal(shape.tokens, shape.kv_heads), normal(shape.tokens, shape.kv_heads))


def copies_to_rotate(bytes_each: int, at_least: int = 2) -> int:
    return min(max(at_least, math.ceil(_ROTATION_BYTES / bytes_each)), _MAX_COPIES)


def checked_error(name: str, out: Floats, inputs: Workload, bound: float) -> float:
    """The relative error of `out` against float64 attention. Raises if it is beyond `bound`."""
    _, kv_heads, dim = inputs.k.shape
    expected = []
    for head, rows in enumerate(inputs.q.astype(np.float64).reshape(kv_heads, -1, dim)):
        scores = rows @ inputs.k[:, head].astype(np.float64).T / math.sqrt(dim)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        expected.append(weights @ inputs.v[:, head].astype(np.float64) / weights.sum(axis=1, keepdims=True))
    want = np.concatenate(expected)
    error = float(np.linalg.norm(out.reshape(want.shape) - want) / np.linalg.norm(want))
    if not error <= bound:
        raise WrongResultError(f"{name} is off by {error:.2g} from float64 attention, beyond the bound of {bound:g}")
    return error

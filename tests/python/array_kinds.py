"""The kinds of array that the package takes, made from NumPy's and turned back into them."""

import numpy as np
import pytest


class PlainDLPack:
    """An array of a library that offers DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


KINDS = [
    ("numpy", "float32"),
    ("numpy", "float16"),
    ("torch", "float32"),
    ("torch", "float16"),
    ("torch", "bfloat16"),
    ("dlpack", "float32"),
    ("dlpack", "float16"),
    ("dlpack", "bfloat16"),
]


def normal(*shape, seed=0):
    """Seeded N(0, 1) values in steps of 1/32, which f32, f16 and bf16 all hold exactly."""
    return np.round(np.random.default_rng(seed).standard_normal(shape, np.float32) * 32) / 32


def as_kind(x, kind, dtype, strided=False):
    """If `strided`, a view with its first two axes swapped in memory and a NaN after each element."""
    memory = np.stack([x, np.full_like(x, np.nan)], axis=-1).swapaxes(0, 1).copy() if strided else x
    if kind == "torch" or dtype == "bfloat16":
        torch = pytest.importorskip("torch")
        array = torch.from_numpy(memory).to(getattr(torch, dtype))
    else:
        array = memory.astype(dtype)
    if strided:
        array = array.swapaxes(0, 1)[..., 0]
    return PlainDLPack(array) if kind == "dlpack" else array


def describe(array):
    """The library and the element type, as in `KINDS`."""
    return type(array).__module__, str(array.dtype).removeprefix("torch.")


def relative_error(got, want):
    got, want = (np.asarray(x.float() if hasattr(x, "float") else x, np.float64) for x in (got, want))
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)

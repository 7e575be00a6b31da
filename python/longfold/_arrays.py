"""Passes NumPy, PyTorch and other DLPack arrays to the native module and back, without copying them."""

import sys
from typing import Any

import numpy as np

from longfold import _core

Array = Any


def is_torch(array: Array) -> bool:
    """Never imports PyTorch: whoever has one of its tensors has done that."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def to_native(name: str, array: Array, also: str | None = None) -> object:
    """`also` names a type that is taken beside the floats: "int8" or "bool"."""
    if isinstance(array, np.ndarray):
        if _checked_type(name, str(array.dtype), also) == "bfloat16":  # From ml_dtypes, which NumPy cannot export.
            return (array.view(np.uint16),)
        return array if array.flags.aligned else array.copy()
    if is_torch(array):
        torch = sys.modules["torch"]
        _checked_type(name, str(array.dtype), also)
        if not array.is_cpu or array.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor in host memory, not {array.layout} on {array.device}")
        return torch.utils.dlpack.to_dlpack((array.detach() if array.requires_grad else array).resolve_neg())
    if hasattr(array, "__dlpack__"):
        return array
    raise TypeError(f"{name} must be a NumPy, PyTorch or DLPack array, not {type(array).__name__}")


def from_native(tensor: _core.Tensor, like: Array) -> Array:
    """The same kind of array as `like`. If its library cannot make one: NumPy, or for bfloat16 a DLPack producer."""
    values = tensor.numpy()
    is_bfloat16 = values.dtype == np.uint16
    if is_torch(like):
        torch = sys.modules["torch"]
        return torch.from_numpy(values).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(values)
    if isinstance(like, np.ndarray):
        return values.view(like.dtype) if is_bfloat16 else values
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().from_dlpack(tensor.dlpack())
    return tensor.dlpack() if is_bfloat16 else values


def results_like(q: Array, result: tuple[_core.Tensor, _core.Tensor], return_lse: bool) -> Array:
    out, lse = result
    return (from_native(out, q), from_native(lse, q)) if return_lse else from_native(out, q)


def _checked_type(name: str, dtype: str, also: str | None) -> str:
    if dtype.removeprefix("torch.") not in ("float32", "float16", "bfloat16", also):
        raise TypeError(f"{name} must be {also + ', ' if also else ''}float32, float16 or bfloat16, not {dtype}")
    return dtype

"""Passes NumPy, PyTorch and other DLPack arrays to the native module and back, without copying them."""

import functools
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
    if _core.is_plain_cuda_tensor(array):  # A decoding step has no microsecond to spare for the rest.
        return array
    if isinstance(array, np.ndarray):
        if _checked_type(name, array.dtype, also) == "bfloat16":  # From ml_dtypes, which NumPy cannot export.
            return (array.view(np.uint16),)
        return array if array.flags.aligned else array.copy()
    if is_torch(array):
        torch = sys.modules["torch"]
        _checked_type(name, array.dtype, also)
        is_cuda = array.is_cuda
        if not (is_cuda or array.is_cpu) or array.layout != torch.strided:
            raise TypeError(
                f"{name} must be a dense tensor in host or CUDA memory, not {array.layout} on {array.device}"
            )
        if array.is_neg():
            array = array.detach().resolve_neg()
        if is_cuda:
            _core.use_pytorch(torch)
            return array
        return torch.utils.dlpack.to_dlpack(array.detach() if array.requires_grad else array)
    if hasattr(array, "__dlpack__"):
        return array
    raise TypeError(f"{name} must be a NumPy, PyTorch or DLPack array, not {type(array).__name__}")


def from_native(tensor: _core.Tensor, like: Array) -> Array:
    """The same kind of array as `like`. If its library cannot make one: NumPy, or for bfloat16 a DLPack producer."""
    if (on_cuda := tensor.pytorch()) is not None and is_torch(like):
        return on_cuda
    if is_torch(like):
        return sys.modules["torch"].from_dlpack(tensor.dlpack().__dlpack__())  # A capsule skips the negotiation.
    values = tensor.numpy()
    is_bfloat16 = values.dtype == np.uint16
    if isinstance(like, np.ndarray):
        return values.view(like.dtype) if is_bfloat16 else values
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().from_dlpack(tensor.dlpack())
    return tensor.dlpack() if is_bfloat16 else values


def results_like(q: Array, result: tuple[_core.Tensor, _core.Tensor], return_lse: bool) -> Array:
    out, lse = result
    return (from_native(out, q), from_native(lse, q)) if return_lse else from_native(out, q)


@functools.cache  # Spelling a type takes longer than passing the array.
def type_name(dtype: object) -> str:
    """NumPy's name for a type of NumPy or PyTorch."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def _checked_type(name: str, dtype: object, also: str | None) -> str:
    if type_name(dtype) not in ("float32", "float16", "bfloat16", also):
        raise TypeError(f"{name} must be {also + ', ' if also else ''}float32, float16 or bfloat16, not {dtype}")
    return str(dtype)

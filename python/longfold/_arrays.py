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


def to_native(name: str, array: Array) -> object:
    if isinstance(array, np.ndarray):
        if array.dtype in (np.float32, np.float16):
            return array if array.flags.aligned else array.copy()
        if array.dtype.name == "bfloat16":  # From ml_dtypes, which NumPy cannot export.
            return (array.view(np.uint16),)
        raise _wrong_type(name, array.dtype)
    if is_torch(array):
        torch = sys.modules["torch"]
        if array.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise _wrong_type(name, array.dtype)
        if not array.is_cpu or array.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor in host memory, not {array.layout} on {array.device}")
        return torch.utils.dlpack.to_dlpack((array.detach() if array.requires_grad else array).resolve_neg())
    if hasattr(array, "__dlpack__"):
        return array
    raise TypeError(f"{name} must be a NumPy, PyTorch or DLPack array, not {type(array).__name__}")


def from_native(tensor: _core.Tensor, like: Array) -> Array:
    """The same kind of array as `like`; NumPy where its library offers no way to make one."""
    if is_torch(like):
        result = sys.modules["torch"].from_numpy(values := tensor.numpy())
    elif isinstance(like, np.ndarray):
        result = values = tensor.numpy()
    else:
        library = like.__array_namespace__() if hasattr(like, "__array_namespace__") else np
        return library.from_dlpack(tensor.dlpack())
    return result.view(like.dtype) if values.dtype == np.uint16 else result  # The bits of bfloat16.


def _wrong_type(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name} must be float32, float16 or bfloat16, not {dtype}")

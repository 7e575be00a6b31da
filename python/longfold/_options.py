"""Turns options into what the native module takes, with errors that name them. The library checks their values."""

import operator
from contextlib import suppress
from typing import Any

import numpy as np

from longfold._arrays import is_torch, to_native, type_name

_DTYPE_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def integer(name: str, value: Any, bits: int = 32) -> int:
    try:
        found = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if found.bit_length() >= bits:
        raise ValueError(f"{name} is {found}, far beyond its range")
    return found


def optional_integer(name: str, value: Any, bits: int = 32) -> int | None:
    return None if value is None else integer(name, value, bits)


def seed(value: Any) -> int:
    found = integer("seed", value, 65)
    if found < 0:
        raise ValueError(f"seed must not be negative, but is {found}")
    return found


def number(name: str, value: Any) -> float:
    if hasattr(value, "__float__"):
        with suppress(TypeError, ValueError, RuntimeError):  # An array of several numbers.
            return float(value)
    raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def optional_number(name: str, value: Any) -> float | None:
    return None if value is None else number(name, value)


def numbers(name: str, values: Any) -> list[float]:
    """A flat list from a sequence or an array, and an empty one for None."""
    if values is None:
        return []
    try:
        found = [number(name, value) for value in (values.tolist() if hasattr(values, "tolist") else values)]
    except TypeError:
        raise TypeError(f"{name} must be a flat sequence of numbers") from None
    if not found:
        raise ValueError(f"{name} is empty")
    return found


def integers(name: str, values: Any) -> list[int]:
    try:
        entries = list(values.tolist() if hasattr(values, "tolist") else values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {type(values).__name__}") from None
    return [integer(f"each of {name}", entry, 64) for entry in entries]


def token_ids(values: Any, k: Any) -> list[int]:
    """The library takes an empty list for no ids, so one that was given for tokens is refused here."""
    if values is None:
        return []
    ids = integers("token_ids", values)
    if not ids and any(getattr(k, "shape", ())[:1]):
        raise ValueError(f"token_ids has 0 entries for {k.shape[0]} tokens")
    return ids


def scores(
    scale: Any, softcap: Any, sink_logits: Any, return_lse: bool
) -> tuple[float | None, float | None, Any, bool]:
    """Sink logits become a list, unless they are a CUDA tensor that the GPU can read where it lies."""
    if scale is softcap is sink_logits is None:
        return None, None, [], bool(return_lse)
    stay = _is_cuda_vector(sink_logits)
    return (
        optional_number("scale", scale),
        optional_number("softcap", softcap),
        to_native("sink_logits", sink_logits) if stay else numbers("sink_logits", sink_logits),
        bool(return_lse),
    )


def _is_cuda_vector(array: Any) -> bool:
    is_vector = is_torch(array) and array.is_cuda and array.ndim == 1
    return is_vector and type_name(array.dtype) in _DTYPE_NAMES


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


def dtype_name(dtype: Any) -> str:
    """Takes Longfold's names, and NumPy's and PyTorch's types and names."""
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


def per_layer(name: str, value: Any, layers: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * layers
    if len(value) != layers:
        raise ValueError(f"{name} has {len(value)} entries for {layers} layers")
    return list(value)

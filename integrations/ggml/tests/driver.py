"""One FLASH_ATTN_EXT node over NumPy's arrays: computed by ggml alone, with Longfold loaded, and in float64."""

import ctypes
import weakref
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from gguf.quants import dequantize, quantize
from numpy.typing import NDArray

_BUILD = Path(__file__).resolve().parents[3] / "build"
PROGRAMS = _BUILD / "llama" / "bin"
CHECKOUT = _BUILD / "downloads" / "llama.cpp"
LIBRARY = _BUILD / "ggml" / "libggml-longfold.so"

_ALIGNMENT = 64


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "init": (c_void_p, _ContextOptions),
    "free": (None, c_void_p),
    "new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "permute": (c_void_p, c_void_p, c_void_p, *[c_int] * 4),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "flash_attn_ext_rows": (c_void_p, *[c_void_p] * 6, *[c_float] * 3),
    "flash_attn_ext_add_sinks": (None, c_void_p, c_void_p),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_load": (c_void_p, c_char_p),
    "backend_init_by_name": (c_void_p, c_char_p, c_char_p),
    "backend_reg_by_name": (c_void_p, c_char_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


@dataclass(frozen=True)
class Side:
    """Keys or values, [sequences, tokens, heads, dim], in one of ggml's types."""

    type: GGMLQuantizationType
    stored: NDArray[Any]
    dim: int

    @classmethod
    def of(cls, type_name: str, numbers: NDArray[Any]) -> "Side":
        kind = GGMLQuantizationType[type_name.upper()]
        return cls(kind, quantize(numbers.astype(np.float32), kind), numbers.shape[-1])

    def head(self, sequence: int, head: int) -> NDArray[np.float64]:
        stored = np.ascontiguousarray(self.stored[sequence % len(self.stored), :, head])
        return dequantize(stored, self.type).astype(np.float64)


@dataclass(frozen=True)
class Problem:
    q: NDArray[np.float32]  # [sequences, queries, heads, dim]
    k: Side
    v: Side
    mask: NDArray[np.float16]  # [sequences or 1, heads or 1, queries, keys]
    sinks: NDArray[np.float32] | None = None
    rows: NDArray[np.int32] | None = None  # [sequences, keys]: the tokens of one cache that each sequence has
    softcap: float = 0
    max_bias: float = 0
    is_head_major: bool = False  # llama.cpp's own cache has a token's heads side by side.

    def in_float64(self, sequence: int, head: int) -> NDArray[np.float64]:
        """The result of one head, [queries, dim]."""
        k, v = (side.head(sequence, head * side.stored.shape[2] // self.q.shape[2]) for side in (self.k, self.v))
        if self.rows is not None:
            k, v = k[self.rows[sequence]], v[self.rows[sequence]]
        mask = self.mask[sequence % len(self.mask), head % self.mask.shape[1]]
        seen = (mask > -np.inf).any(axis=0)
        scores = self.q[sequence, :, head] @ k[seen].T / np.sqrt(self.k.dim)
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        weights = np.exp(scores + mask[:, seen])
        totals = weights.sum(axis=1, keepdims=True) + (0 if self.sinks is None else np.exp(self.sinks[head]))
        result: NDArray[np.float64] = weights @ v[seen] / np.where(totals == 0, 1, totals)
        return result


class Ggml:
    """Two CPU back ends: `stock` is from before Longfold was loaded, and `longfold` from after."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(PROGRAMS / "libggml.so"), ctypes.RTLD_GLOBAL)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self, name)
            function.restype, function.argtypes = result, arguments
        self.backend_load_all_from_path(bytes(PROGRAMS))
        self.stock: int = self.backend_init_by_name(b"CPU", None)
        if not self.backend_load(bytes(LIBRARY)):
            raise RuntimeError(f"ggml did not load {LIBRARY}")
        self.longfold: int = self.backend_init_by_name(b"CPU", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, f"ggml_{name}")

    def set_threads(self, threads: int) -> None:
        address = self.backend_reg_get_proc_address(self.backend_reg_by_name(b"CPU"), b"ggml_backend_set_n_threads")
        for backend in (self.stock, self.longfold):
            ctypes.CFUNCTYPE(None, c_void_p, c_int)(address)(backend, threads)


class Graph:
    """Holds its own copy of a problem's arrays."""

    def __init__(self, ggml: Ggml, problem: Problem) -> None:
        self._ggml = ggml
        self._arrays: list[NDArray[Any]] = []
        self._context = ggml.init(_ContextOptions(2**16, None, True))
        weakref.finalize(self, ggml.free, self._context)

        sides = [Side.of("f32", problem.q), problem.k, problem.v]
        sources = [self._by_head(side, problem.is_head_major) for side in sides]
        sources.append(self._tensor(GGMLQuantizationType.F16, problem.mask))
        if problem.rows is not None:
            sources.append(self._tensor(GGMLQuantizationType.I32, problem.rows[None, None]))
        attend = ggml.flash_attn_ext if problem.rows is None else ggml.flash_attn_ext_rows
        node = attend(self._context, *sources, problem.k.dim**-0.5, problem.max_bias, problem.softcap)
        if problem.sinks is not None:
            sinks = self._tensor(GGMLQuantizationType.F32, problem.sinks[None, None, None])
            ggml.flash_attn_ext_add_sinks(node, sinks)
        self._out = self._place(node, np.full((*problem.q.shape[:3], problem.v.dim), np.nan, np.float32))
        self._graph = ggml.new_graph_custom(self._context, 16, False)
        ggml.build_forward_expand(self._graph, node)

    def compute(self, backend: int) -> NDArray[np.float32]:
        """The result, which the next call overwrites."""
        if status := self._ggml.backend_graph_compute(backend, self._graph):
            raise RuntimeError(f"ggml failed with the status {status}")
        return self._out

    def _by_head(self, side: Side, is_head_major: bool) -> int:
        if is_head_major:
            return self._tensor(side.type, side.stored.swapaxes(1, 2), side.dim)
        return int(self._ggml.permute(self._context, self._tensor(side.type, side.stored, side.dim), 0, 2, 1, 3))

    def _tensor(self, kind: GGMLQuantizationType, array: NDArray[Any], dim: int | None = None) -> int:
        tensor: int = self._ggml.new_tensor_4d(self._context, kind, dim or array.shape[3], *array.shape[2::-1])
        self._place(tensor, array)
        return tensor

    def _place(self, tensor: int, array: NDArray[Any]) -> NDArray[Any]:
        memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
        copy = memory[-memory.ctypes.data % _ALIGNMENT :][: array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        self._arrays.append(copy)
        buffer = self._ggml.backend_cpu_buffer_from_ptr(copy.ctypes, copy.nbytes)
        weakref.finalize(self, self._ggml.backend_buffer_free, buffer)
        self._ggml.backend_tensor_alloc(buffer, tensor, copy.ctypes)
        return copy


def causal_mask(queries: int, keys: int) -> NDArray[np.float16]:
    return np.triu(np.full((1, 1, queries, keys), -np.inf, np.float16), keys - queries + 1)


def relative_error(got: NDArray[Any], want: NDArray[Any]) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))

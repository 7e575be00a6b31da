"""The few functions of ggml that the benchmark calls, from the libraries that llama-cpp-python carries."""

import ctypes
import weakref
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longfold import _core
from longfold._bench.jobs import UnsupportedError

TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8}
BLOCK = 32  # The elements that share a scale in a quantized type.

_ALIGNMENT = 64
_CONTEXT_BYTES = 2**20  # For the descriptions of tensors and graphs.
_GRAPH_NODES = 8


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "ggml_init": (c_void_p, _ContextOptions),
    "ggml_free": (None, c_void_p),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "dequantize_row_q4_0": (None, c_void_p, c_void_p, c_int64),
    "dequantize_row_q8_0": (None, c_void_p, c_void_p, c_int64),
    "ggml_new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "ggml_flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_backend_free": (None, c_void_p),
}


@cache
def library() -> ctypes.CDLL:
    """Loads the CPU back end, and with it the base library, but not llama.cpp itself."""
    spec = find_spec("llama_cpp")
    if spec is None or spec.origin is None:
        raise UnsupportedError("llama-cpp-python is not installed")
    folder = Path(spec.origin).with_name("lib")
    try:
        loaded = ctypes.CDLL(str(min(folder.glob("libggml-cpu.*"), default=folder / "libggml-cpu.so")))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise UnsupportedError(f"its ggml cannot be used: {error}") from None
    return loaded


def quantized(rows: NDArray[Any], type_name: str) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """The bytes of each row in a type, and the rows that they stand for."""
    values, dim = np.array(rows, np.float32, order="C"), rows.shape[-1]
    codes = np.empty((*rows.shape[:-1], library().ggml_row_size(TYPES[type_name], dim)), np.uint8)
    library().ggml_quantize_chunk(TYPES[type_name], values.ctypes, codes.ctypes, 0, values.size // dim, dim, None)
    if type_name == "f16":
        return codes, codes.view(np.float16).astype(np.float32)
    getattr(library(), f"dequantize_row_{type_name}")(codes.ctypes, values.ctypes, values.size)
    return codes, values


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Context:
    """Tensors over NumPy's memory, and graphs that run on as many threads as Longfold's kernels."""

    def __init__(self) -> None:
        self._ggml = library()
        self._arrays: list[NDArray[Any]] = []
        self._context = self._ggml.ggml_init(_ContextOptions(_CONTEXT_BYTES, None, True))
        self._backend = self._ggml.ggml_backend_cpu_init()
        weakref.finalize(self, self._ggml.ggml_free, self._context)
        weakref.finalize(self, self._ggml.ggml_backend_free, self._backend)
        self._ggml.ggml_backend_cpu_set_n_threads(self._backend, ctypes.CDLL(_core.__file__).omp_get_max_threads())

    def tensor(self, type_name: str, rows: NDArray[Any], row_length: int) -> int:
        """Holds a copy of `rows`, which has four axes."""
        tensor = self._ggml.ggml_new_tensor_4d(self._context, TYPES[type_name], row_length, *rows.shape[2::-1])
        return self._place(tensor, aligned_copy(rows))

    def attention(self, q: int, k: int, v: int, mask: int | None, scale: float, out: NDArray[np.float32]) -> int:
        """A graph that fills `out`, which comes from `aligned_copy`."""
        result = self._place(self._ggml.ggml_flash_attn_ext(self._context, q, k, v, mask, scale, 0, 0), out)
        graph: int = self._ggml.ggml_new_graph_custom(self._context, _GRAPH_NODES, False)
        self._ggml.ggml_build_forward_expand(graph, result)
        return graph

    def compute(self, graph: int) -> None:
        if status := self._ggml.ggml_backend_graph_compute(self._backend, graph):
            raise UnsupportedError(f"ggml failed with the status {status}")

    def _place(self, tensor: int, array: NDArray[Any]) -> int:
        self._arrays.append(array)
        buffer = self._ggml.ggml_backend_cpu_buffer_from_ptr(array.ctypes, array.nbytes)
        weakref.finalize(self, self._ggml.ggml_backend_buffer_free, buffer)
        self._ggml.ggml_backend_tensor_alloc(buffer, tensor, array.ctypes)
        return tensor

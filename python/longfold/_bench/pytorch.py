"""PyTorch's attention as a peer: cuDNN and FlashAttention on a GPU, and each type on the CPU."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from longfold import Device
from longfold._bench.cases import Answers, Case, Inputs, make_inputs
from longfold._bench.jobs import Entry, Job, UnsupportedError
from longfold._bench.timing import MOST_CALLS_PER_ROUND, Rounds
from longfold._bench.workload import copies_to_rotate

_ERROR_BOUNDS = {torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float32: 1e-4}
_VARIANTS: dict[str, dict[str, tuple[torch.dtype, SDPBackend | None]]] = {
    "cpu": {
        "PyTorch f16": (torch.float16, None),
        "PyTorch bf16": (torch.bfloat16, None),
        "PyTorch f32": (torch.float32, None),
    },
    "cuda": {
        "cuDNN f16": (torch.float16, SDPBackend.CUDNN_ATTENTION),
        "FlashAttention f16": (torch.float16, SDPBackend.FLASH_ATTENTION),
    },
}
_MAX_QUERIES_AS_ROWS = 16  # More fill a kernel's tiles by themselves.


def choose_device(beside: Device) -> str:
    if beside.backend == "cpu":
        return "cpu"
    if not torch.cuda.is_available():
        raise UnsupportedError("it has no CUDA device here")
    if beside.backend == "cuda":
        torch.cuda.set_device(beside.id)
    return "cuda"


def entries(case: Case, beside: Device) -> list[Entry]:
    device, inputs = choose_device(beside), make_inputs(case)

    @cache
    def load(dtype: torch.dtype) -> tuple[list[torch.Tensor], Answers]:
        tensors = [torch.from_numpy(np.array(x)).to(device, dtype) for x in (inputs.q, inputs.k, inputs.v)]
        return tensors, Answers(case, Inputs(*(x.float().cpu().numpy() for x in tensors)))

    def prepare(dtype: torch.dtype, kernel: SDPBackend | None, as_rows: bool) -> Job:
        with nullcontext() if kernel is None else sdpa_kernel(kernel), warnings.catch_warnings(action="ignore"):
            try:
                return _job(case, *load(dtype), as_rows)
            except RuntimeError as error:  # This kernel does not take this shape, or the GPU is full.
                raise UnsupportedError(str(error).splitlines()[0]) from None

    ways = (False, True) if case.queries <= _MAX_QUERIES_AS_ROWS and case.heads > case.kv_heads else (False,)
    return [(name, partial(prepare, *variant, way)) for name, variant in _VARIANTS[device].items() for way in ways]


def _job(case: Case, tensors: list[torch.Tensor], answers: Answers, as_rows: bool) -> Job:
    """With `as_rows`, a KV head's queries are the rows of one head, so a kernel without grouping reads it once."""
    q, k, v = tensors
    q = q.unflatten(0, (case.batch, case.queries)).transpose(1, 2).contiguous()
    query = q.view(case.batch, case.kv_heads, -1, case.head_dim) if as_rows else q
    k, v = (x.transpose(0, 1)[case.streams.tolist()].contiguous() for x in (k, v))
    size = case.batch * (k.nbytes + v.nbytes)
    layers = [[x.repeat(case.batch, 1, 1, 1) for x in (k, v)] for _ in range(copies_to_rotate(size))]
    options = _masking(case, query, as_rows) | {"enable_gqa": query.shape[1] > case.kv_heads}

    def attend(layer: int) -> torch.Tensor:
        keys, values = layers[layer]
        return F.scaled_dot_product_attention(query, keys, values, **options)

    found = attend(0).reshape(q.shape).transpose(1, 2).float().contiguous().cpu().numpy()
    error = answers.checked_error(found, _ERROR_BOUNDS[q.dtype])
    return Job(size, error, Replay(attend, len(layers)) if q.is_cuda else Rounds(attend, len(layers)))


def _masking(case: Case, query: torch.Tensor, as_rows: bool) -> dict[str, Any]:
    if case.queries == 1:
        return {}
    if as_rows:
        hidden = query.new_full((case.queries, case.tokens), -torch.inf).triu(case.tokens - case.queries + 1)
        return {"attn_mask": hidden.repeat(case.heads // case.kv_heads, 1)}
    if case.queries == case.tokens:
        return {"is_causal": True}
    from torch.nn.attention.bias import causal_lower_right  # It takes seconds to import.

    return {"attn_mask": causal_lower_right(case.queries, case.tokens)}


class Replay:
    """Times a CUDA graph of the calls, so that the host's cost is left out, as it is for Longfold."""

    def __init__(self, attend: Callable[[int], torch.Tensor], layers: int) -> None:
        self._attend = attend  # It owns the tensors that the graph reads.
        self._calls = max(layers, MOST_CALLS_PER_ROUND)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for call in range(self._calls):
                attend(call % layers)

    def __call__(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / self._calls

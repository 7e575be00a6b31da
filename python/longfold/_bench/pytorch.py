"""PyTorch's decode as a peer: each way of calling its attention is timed, and the fastest counts."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from longfold._bench.timing import Timing, median_seconds
from longfold._bench.workload import Workload, checked_error, copies_to_rotate

_TYPES = {"f16": (torch.float16, 2e-3), "bf16": (torch.bfloat16, 1e-2), "f32": (torch.float32, 1e-4)}
_CUDA_KERNELS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}
_GPU_CALLS_PER_ROUND = 24


def can_run(on_gpu: bool) -> bool:
    return not on_gpu or torch.cuda.is_available()


def time_decode(inputs: Workload, on_gpu: bool, warm_up_seconds: float) -> Iterator[Timing]:
    """The best for each of CUDA's kernels in f16, or for each type on the CPU."""
    variants: list[tuple[str, str, AbstractContextManager[object]]]
    if on_gpu:
        variants = [(f"PyTorch {name} f16", "f16", sdpa_kernel(kernel)) for name, kernel in _CUDA_KERNELS.items()]
    else:
        variants = [(f"PyTorch {type_name}", type_name, nullcontext()) for type_name in _TYPES]
    for name, type_name, kernel in variants:
        with kernel, torch.inference_mode():
            timings = list(_time_variant(name, inputs, type_name, on_gpu, warm_up_seconds))
        if timings:
            yield min(timings, key=lambda timing: timing.microseconds)


def _time_variant(name: str, inputs: Workload, type_name: str, on_gpu: bool, warm_up: float) -> Iterator[Timing]:
    dtype, bound = _TYPES[type_name]
    q, k, v = (torch.from_numpy(x).to(dtype) for x in (inputs.q, inputs.k, inputs.v))
    rounded = Workload(*(x.float().numpy() for x in (q, k, v)))
    q, k, v = (x.transpose(0, 1)[None].contiguous().to("cuda" if on_gpu else "cpu") for x in (q, k, v))
    layers = [(k.clone(), v.clone()) for _ in range(copies_to_rotate(k.nbytes + v.nbytes))]
    # A KV head's queries as rows of one head let a kernel without grouping read that head once.
    for query in (q.reshape(1, k.shape[1], -1, q.shape[3]), q):

        def attend(layer: int, query: torch.Tensor = query) -> torch.Tensor:
            keys, values = layers[layer % len(layers)]
            return F.scaled_dot_product_attention(query, keys, values, enable_gqa=query is q)

        try:
            out = attend(0)
        except RuntimeError:  # This kernel does not take this shape.
            continue
        error = checked_error(name, out.float().cpu().numpy(), rounded, bound)
        measure = _on_gpu(attend, max(len(layers), _GPU_CALLS_PER_ROUND)) if on_gpu else _on_cpu(attend, len(layers))
        seconds, clock = median_seconds(measure, warm_up, on_gpu)
        yield Timing(name, 1e6 * seconds, k.nbytes + v.nbytes, error, clock_mhz=clock)


def _on_cpu(attend: Callable[[int], torch.Tensor], calls: int) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        for call in range(calls):
            attend(call)
        return (time.perf_counter() - start) / calls

    return measure


def _on_gpu(attend: Callable[[int], torch.Tensor], calls: int) -> Callable[[], float]:
    """Replays a graph, so that the host's cost is left out, as it is for Longfold."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            attend(call)

    def measure() -> float:
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return measure

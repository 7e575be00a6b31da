"""Captures CUDA graphs so that a failure leaves PyTorch usable, and so that a model's graphs reuse one pool of memory.

`torch.cuda.graph` does neither. It also empties PyTorch's cache, which the next prompt would have to fill again.
"""

import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_broken_graphs: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocator of pinned memory goes on pointing at them.


class Recorder:
    """Serves one graph at a time, since all of its graphs work in the same memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._keeper = _trivial_graph(device)  # A pool lasts as long as some graph of it does.

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A function that does the GPU's part of `work`, and the tensors that it fills. Nothing runs yet."""
        graph, pool = torch.cuda.CUDAGraph(), self._keeper.pool()
        with torch.cuda.device(self.device), torch.cuda.stream(_capture_stream(self.device)), _without_collection():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                with _refusing_waits():
                    results = work()
            except BaseException:
                with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # The graph may be empty.
                    self._end(graph)
                raise
            self._end(graph)
        return graph.replay, results

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has voided the capture. PyTorch's allocator, and its random numbers, still take it to be under way.
            _broken_graphs.append(graph)
            with suppress(RuntimeError):  # Newer releases have seen to it.
                torch._C._cuda_endAllocateToPool(self.device.index, self._keeper.pool())
            with suppress(RuntimeError):  # The next launch would report CUDA's last error again.
                torch.zeros(1, device=self.device)
            self._keeper = _trivial_graph(self.device)  # A capture that ends well sets the random numbers right.
            raise


def _trivial_graph(device: torch.device) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # The first graph makes tensors for the random numbers, which later captures write to in whatever mode.
    with torch.inference_mode(False), torch.cuda.stream(_capture_stream(device)), _without_collection():
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            torch.zeros(1, device=device)
        finally:
            graph.capture_end()
    return graph


@functools.cache  # cuBLAS keeps a workspace for each stream that it meets.
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the same few streams to all who ask. Those of a high priority are seldom asked for."""
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Garbage may hold another graph, whose destruction would void the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Has PyTorch raise in place of a wait for the GPU, which would void the capture. That would bind all threads."""
    if threading.active_count() > 1:
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode(mode)

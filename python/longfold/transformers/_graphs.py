"""Replays the decoder's steps of one token from a CUDA graph, since Python takes longer to launch them than they run.

A graph lasts no longer than the call of `generate` that made it, within which the weights stay where they are.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from longfold._options import dtype_name
from longfold.transformers._batch import Batch
from longfold.transformers._recipe import Recipe
from longfold.transformers._rope import changes_with_length

# Of one graph. Their tokens are held both exact and compressed until it is dropped.
_STEPS = 256
# The others wait for the GPU within a step, replace their states, or take inputs that grow.
_SERVED_TYPES = ("llama", "gpt2", "mistral", "phi3", "qwen2", "qwen3", "gemma2", "gemma3_text")

_ONE_CAPTURE = threading.Lock()  # PyTorch allows no more in a process.


def require_capturable(model: PreTrainedModel, decoder: Any, recipe: Recipe, has_budget: bool) -> None:
    def refuse(what: str) -> NoReturn:
        raise ValueError(f"enable: cuda_graphs=True does not serve {what}")

    if model.config.model_type not in _SERVED_TYPES:
        refuse(f"models of type {model.config.model_type!r}; it serves {', '.join(_SERVED_TYPES)}")
    if changes_with_length(decoder):
        refuse("a RoPE that changes with the length of the sequence")
    if has_budget:
        refuse("a memory_budget")
    if recipe.group is not None:
        refuse("a sharded cache")
    if any(name.startswith("basis-") for formats in recipe.formats for name in (formats.keys, formats.values)):
        refuse("basis formats")
    own_dtype = dtype_name(model.dtype)
    if recipe.dtype != own_dtype:
        refuse(f"exact tokens in {recipe.dtype} for a model in {own_dtype}; pass dtype={own_dtype!r}")
    devices = sorted({str(weight.device) for weight in decoder.parameters()})
    if len(devices) > 1 or not devices[0].startswith("cuda"):
        refuse(f"a model on {' and '.join(devices)}; it must be on one CUDA GPU")


class StepGraphs:
    """Serves the forward passes of one call of `generate`."""

    def __init__(self, batch: Batch) -> None:
        if torch.is_autocast_enabled("cuda") and dtype_name(torch.get_autocast_dtype("cuda")) != batch.recipe.dtype:
            raise ValueError("cuda_graphs=True does not serve autocast to another type than the model's")
        self._batch = batch
        self._graph: _Graph | None = None
        self._is_warm = False  # Libraries such as cuBLAS cannot start up under a capture.

    def forward(self, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Inside `Batch.extending`. Without `position_ids`, the decoder would work them out on the host."""
        if not self._is_warm or not self._batch.is_plain_step or arguments.get("position_ids") is None:
            self._is_warm = True
            return decoder(**arguments)
        if self._graph is None or not self._graph.serves(self._batch, arguments):
            self._graph = None  # Its memory can then go to the next one.
            self._graph = _Graph(self._batch, decoder, arguments)
        return self._graph.replay(arguments)

    def close(self) -> None:
        if self._graph is not None:
            self._graph = None
            for row in self._batch.rows:
                row.reserve(0)


class _Graph:
    def __init__(self, batch: Batch, decoder: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._rows, self._signature = list(batch.rows), _signature(arguments)
        self._length, self._last_length = batch.length, batch.length + _STEPS
        self._inputs = {name: x.clone() for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        for row in self._rows:
            row.reserve(_STEPS)
        gpu = self._inputs["position_ids"].device
        with _ONE_CAPTURE, torch.cuda.device(gpu):
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=_capture_stream(gpu), capture_error_mode="thread_local"):
                self._outputs = decoder(**(arguments | self._inputs))

    def serves(self, batch: Batch, arguments: dict[str, Any]) -> bool:
        has_room = batch.rows == self._rows and batch.length == self._length < self._last_length
        return has_room and _signature(arguments) == self._signature

    def replay(self, arguments: dict[str, Any]) -> Any:
        for name, tensor in self._inputs.items():
            tensor.copy_(arguments[name])
        self._graph.replay()
        self._length += 1
        return _copied(self._outputs)


@functools.cache  # cuBLAS keeps a workspace for each stream that it meets.
def _capture_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


def _signature(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: (x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


def _copied(outputs: Any) -> Any:
    """The next replay overwrites the graph's own, and `generate` may keep hidden states."""
    if isinstance(outputs, torch.Tensor):
        return outputs.clone()
    if isinstance(outputs, ModelOutput):
        return type(outputs)(**{name: _copied(x) for name, x in outputs.items()})
    return tuple(map(_copied, outputs)) if isinstance(outputs, tuple) else outputs

"""Decides whether a CUDA graph can stand in for the decoder's step. An obstacle is named as what is not served."""

import sys
import threading
import traceback
from typing import Any

import torch
from torch.nn.modules import module as nn_module

from longfold._options import dtype_name
from longfold.transformers._hooks import home
from longfold.transformers._recipe import Recipe
from longfold.transformers._rope import changes_with_length
from longfold.transformers._wrappers import MethodWrapper

# Their modules do nothing in a step but launch kernels. Transformers wraps some of its own with `kernels`.
_KNOWN_PACKAGES = ("torch.nn.", "torch.utils._contextlib", "transformers.", "kernels.", "peft.", "longfold.")
# A thread with one of these on its stack is running a model.
_MODEL_RUNNERS = ("torch.nn.modules.module", "transformers.generation.utils", "longfold.transformers._generate")
_WITH_GROUPED_MATMUL = (9, 10)  # Compute capabilities. On others, and in other types than bf16, the host loops.


def require_capturable(decoder: Any, recipe: Recipe, has_budget: bool) -> None:
    if obstacle := "a memory_budget" if has_budget else lasting_obstacle(decoder, recipe):
        raise ValueError(f"enable: cuda_graphs=True does not serve {obstacle}")


def lasting_obstacle(decoder: Any, recipe: Recipe) -> str | None:
    """What makes a capture impossible, in the model and the options of its cache."""
    if changes_with_length(decoder):
        return "a RoPE that changes with the length of the sequence"
    if recipe.capacity:
        return "a memory_budget"
    if recipe.geometry.shared or recipe.geometry.has_chunks:
        return "layers that share their keys, or attend in chunks"
    if recipe.geometry.reads_length:
        return "a model whose layers take the cache's length from the host"
    if recipe.group is not None:
        return "a sharded cache"
    if any(formats.has_basis for formats in recipe.formats):
        return "basis formats"
    if recipe.dtype != (own_dtype := dtype_name(decoder.dtype)):
        return f"exact tokens in {recipe.dtype} for a model in {own_dtype}; pass dtype={own_dtype!r}"
    devices = {weight.device for weight in decoder.parameters()}
    if len(devices) > 1 or not has_graphs(decoder.device):
        return f"a model on {' and '.join(sorted(map(str, devices)))}; it must be on one CUDA GPU"
    return None


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def autocast_obstacle(device: torch.device, recipe: Recipe) -> str | None:
    if torch.is_autocast_enabled(device.type) and dtype_name(torch.get_autocast_dtype(device.type)) != recipe.dtype:
        return "autocast to another type than the model's"
    return None


def experts_obstacle(decoder: Any) -> str | None:
    """Ask within `generate`, which in some releases of Transformers picks another implementation for its steps."""
    implementation = getattr(decoder.config, "_experts_implementation", None)
    if implementation == "grouped_mm" and decoder.dtype == torch.bfloat16 and decoder.device.type == "cuda":
        waits = torch.cuda.get_device_capability(decoder.device)[0] not in _WITH_GROUPED_MATMUL
    else:
        waits = implementation in ("eager", "grouped_mm")
    if waits and any(
        type(module).__name__.endswith("Experts") and hasattr(module, "config") for module in decoder.modules()
    ):
        return f"experts_implementation={implementation!r}, which waits for the GPU here; take 'batched_mm'"
    return None


def has_python_to_run(decoder: Any) -> bool:
    """Whether a step may do more than launch the same kernels, so that a replay would leave something out."""
    if nn_module._global_forward_hooks or nn_module._global_forward_pre_hooks:
        return True
    if torch._C._len_torch_dispatch_stack():
        return True
    if any(type(weight) is not torch.nn.Parameter for weight in decoder.parameters()):
        return True
    return not all(map(_is_plain, decoder.modules()))


def _is_plain(module: torch.nn.Module) -> bool:
    functions: list[Any] = [type(module).forward]
    forward = vars(module).get("forward")
    if isinstance(forward, MethodWrapper):  # The graph is replayed within it, so this module's hooks still run.
        functions.append(forward.replaced)
    else:
        functions += [forward, module._compiled_call_impl]
        functions += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    # Dropout in training draws other numbers in a graph.
    is_random = module.training and isinstance(module, torch.nn.Dropout) and module.p > 0
    return not is_random and all(each is None or home(each).startswith(_KNOWN_PACKAGES) for each in functions)


def is_another_thread_running_a_model() -> bool:
    """During a capture, other threads fail if they wait for the whole GPU, or draw random numbers on it."""
    return any(
        frame.f_globals.get("__name__") in _MODEL_RUNNERS
        for thread, newest in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(newest)
    )

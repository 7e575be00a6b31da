"""Where a command runs its model, and in which type."""

from typing import Any

import torch

import longfold as lf
from longfold.cli.output import CommandError, note

_CPU = torch.device("cpu")


def model_device(cache_device: str) -> torch.device:
    """A CUDA GPU, if `--device` allows one and both PyTorch and Longfold can use it."""
    if not (cache_device == "auto" or cache_device.startswith("cuda")) or not torch.cuda.is_available():
        return _CPU
    if not any(device.backend == "cuda" for device in lf.devices()):
        note("This build of Longfold cannot use the CUDA GPU, so the model runs on the CPU.")
        return _CPU
    return torch.device("cuda" if cache_device == "auto" else cache_device)


def fast_dtype(saved: torch.dtype | None, device: torch.device) -> torch.dtype:
    """The checkpoint's own type where the device has instructions for it, and float32 elsewhere."""
    if device.type == "cuda":
        return saved if saved in (torch.float16, torch.bfloat16) else torch.float32
    return saved if saved is torch.bfloat16 and torch.cpu._is_avx512_bf16_supported() else torch.float32


def place(model: Any, device: torch.device, *, may_stay: bool) -> None:
    """With `may_stay`, a model that is too large for the GPU stays on the CPU."""
    if device == _CPU:
        return
    needed, free = model.get_memory_footprint(), torch.cuda.mem_get_info(device)[0]
    if needed < free:
        model.to(device)
        return
    problem = f"model takes {needed / 1e9:.1f} GB and the GPU has {free / 1e9:.1f} GB free"
    if not may_stay:
        raise CommandError(f"the {problem}; use --device cpu, or a smaller --model")
    note(f"The {problem}, so the model runs on the CPU.")

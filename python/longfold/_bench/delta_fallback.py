"""Transformers' own delta rule, in plain PyTorch on the CPU, as a contestant."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule, torch_recurrent_gated_delta_rule
from transformers.utils import logging

from longfold._bench.delta_jobs import Tensors
from longfold._bench.delta_workload import INPUTS
from longfold._bench.timing import SHORT_WARM_UP_SECONDS


class Fallback:
    name = "Transformers"
    on_gpu = False
    warm_up_seconds = SHORT_WARM_UP_SECONDS

    def __init__(self) -> None:
        logging.set_verbosity_error()  # It warns that it is the fallback.

    def load(self, array: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(array.copy())
        return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor

    def read(self, tensor: torch.Tensor) -> NDArray[Any]:
        return tensor.detach().float().numpy()

    def forward(self, inputs: Tensors) -> Tensors:
        with torch.inference_mode():
            return {"out": _call(torch_chunk_gated_delta_rule, inputs)[0]}

    def forward_and_backward(self, inputs: Tensors) -> Tensors:
        leaves = {name: inputs[name].detach().requires_grad_() for name in INPUTS}
        out, _ = _call(torch_chunk_gated_delta_rule, inputs | leaves)
        gradients = torch.autograd.grad(out, list(leaves.values()), inputs["grad_out"])
        return {"out": out, **dict(zip(INPUTS, gradients, strict=True))}

    def step(self, inputs: Tensors) -> Tensors:
        with torch.inference_mode():
            out, state = _call(torch_recurrent_gated_delta_rule, inputs, output_final_state=True)
        return {"out": out, "state": state}

    def time(self, work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def _call(kernel: Callable[..., Any], inputs: Tensors, **options: bool) -> Any:
    q, k, v, g, beta = (inputs[name] for name in INPUTS)
    if (group := v.shape[2] // q.shape[2]) > 1:  # Some releases leave this to the caller.
        q, k = q.repeat_interleave(group, dim=2), k.repeat_interleave(group, dim=2)
    return kernel(q, k, v, g, beta, initial_state=inputs.get("initial_state"), use_qk_l2norm_in_kernel=True, **options)

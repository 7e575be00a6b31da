"""What the contestants in PyTorch share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longfold._bench.delta_jobs import Tensors
from longfold._bench.delta_workload import INPUTS, options_for

Kernel = Callable[..., Any]  # With the arguments and results of flash-linear-attention's.


class Peer:
    def __init__(self, device: str, chunked: Kernel, recurrent: Kernel) -> None:
        self.on_gpu = device != "cpu"
        self._device, self._chunked, self._recurrent = device, chunked, recurrent

    def load(self, array: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(array.copy())
        return (tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor).to(self._device)

    def read(self, tensor: torch.Tensor) -> NDArray[Any]:
        return tensor.detach().float().cpu().numpy()

    def forward(self, inputs: Tensors) -> Tensors:
        with torch.no_grad():  # What a peer caches in inference mode, it could not use for gradients.
            return {"out": self.call(self._chunked, inputs)[0]}

    def forward_and_backward(self, inputs: Tensors) -> Tensors:
        return self.differentiate(self._chunked, inputs)

    def step(self, inputs: Tensors) -> Tensors:
        with torch.inference_mode():
            out, state = self.call(self._recurrent, inputs, output_final_state=True)
        return {"out": out, "state": state}

    def differentiate(self, kernel: Kernel, inputs: Tensors) -> Tensors:
        leaves = {
            name: inputs[name].detach().requires_grad_() for name in (*INPUTS, "A_log", "dt_bias") if name in inputs
        }
        out, _ = self.call(kernel, inputs | leaves)
        gradients = torch.autograd.grad(out, list(leaves.values()), inputs["grad_out"])
        return {"out": out, **{name: x for name, x in zip(leaves, gradients, strict=True) if name in INPUTS}}

    def takes_groups(self, kernel: Kernel) -> bool:
        """Whether `kernel` takes fewer heads of keys than of values."""
        return False

    def call(self, kernel: Kernel, inputs: Tensors, **options: bool) -> Any:
        q, k, v = inputs["q"], inputs["k"], inputs["v"]
        if (group := v.shape[2] // q.shape[2]) > 1 and not self.takes_groups(kernel):
            q, k = q.repeat_interleave(group, dim=2), k.repeat_interleave(group, dim=2)
        others = {name: x for name, x in inputs.items() if name not in ("q", "k", "v", "grad_out")}
        return kernel(q, k, v, **others, **options_for(inputs), **options)

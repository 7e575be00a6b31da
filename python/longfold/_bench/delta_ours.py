"""Longfold's delta rule as a contestant, with its inputs and results on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longfold import Device, _core
from longfold._bench.delta_jobs import Tensors
from longfold._bench.delta_workload import INPUTS
from longfold._bench.timing import warm_up_seconds
from longfold._device import open_device


class Ours:
    name = "Longfold"
    leeway = 1.0

    def __init__(self, device: Device) -> None:
        self.on_gpu = device.backend != "cpu"
        self.warm_up_seconds = warm_up_seconds(device)
        self._device = open_device(device)

    def load(self, array: NDArray[Any]) -> _core.Tensor:
        return self._device.upload((array,) if array.dtype == np.uint16 else array)

    def read(self, tensor: _core.Tensor) -> NDArray[Any]:
        return tensor.numpy()

    def forward(self, inputs: Tensors) -> Tensors:
        return {"out": _core.gated_delta_rule(inputs, self._options(inputs, False))[0]}

    def forward_and_backward(self, inputs: Tensors) -> Tensors:
        results = self.forward(inputs)
        gradients = _core.gated_delta_rule_backward(inputs, self._options(inputs, False))
        return results | dict(zip(INPUTS, gradients, strict=False))

    def step(self, inputs: Tensors) -> Tensors:
        out, state = _core.gated_delta_rule(inputs, self._options(inputs, True))
        return {"out": out, "state": state}

    def time(self, work: Callable[[], None]) -> float:
        return self._device.time(work)

    def _options(self, inputs: Tensors, output_final_state: bool) -> "_core._DeltaOptions":
        return None, output_final_state, True, "A_log" in inputs, False, False, None, self._device

"""flash-linear-attention's Triton kernels, on CUDA, as a contestant."""

from collections.abc import Callable

import torch
from fla.ops.delta_rule import chunk_delta_rule
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

from longfold import Device
from longfold._bench.delta_jobs import GateRefusedError, Tensors
from longfold._bench.delta_peer import Kernel, Peer
from longfold._bench.timing import warm_up_seconds

_HOLD_CYCLES = 20_000_000  # About 10 ms, in which the host queues a whole round.


class FlashLinearAttention(Peer):
    name = "FLA"
    leeway = 5.0  # Its gradient of g is a difference of rounded sums.

    def __init__(self, device: Device) -> None:
        super().__init__(device.id, chunk_gated_delta_rule, fused_recurrent_gated_delta_rule)
        self.warm_up_seconds = warm_up_seconds(device)
        torch.cuda.set_device(device.id)

    def forward_and_backward(self, inputs: Tensors) -> Tensors:
        if "g" not in inputs:
            return self.differentiate(chunk_delta_rule, inputs)
        try:
            return super().forward_and_backward(inputs)
        except RuntimeError as error:
            if "Hopper" in str(error):  # Some releases of Triton compile the gated backward pass wrongly there.
                raise GateRefusedError(error) from error
            raise

    def takes_groups(self, kernel: Kernel) -> bool:
        return kernel is not chunk_delta_rule

    def time(self, work: Callable[[], None]) -> float:
        """The GPU starts late, so that the host's cost is left out, as it is for Longfold."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HOLD_CYCLES)
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

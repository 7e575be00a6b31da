"""What each rank runs for test_distributed.py, given a back end or "default", and the device that all ranks share."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

import longfold as lf
import longfold.distributed

if __name__ == "__main__":
    backend, device = sys.argv[1:]
    dist.init_process_group(None if backend == "default" else backend, timeout=timedelta(seconds=120))
    tokens = torch.randn(601, 8, 64, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)
    outputs = []
    for kind in (longfold.distributed.Cache, lf.Cache):
        sequence = kind(1, 2, 64, device=device).sequence()
        sequence.append(0, *tokens[:600, 4:].chunk(2, dim=1))
        outputs.append(sequence.step(0, *tokens[600:].split([4, 2, 2], dim=1)).float())
    assert (outputs[0] - outputs[1]).norm() < 4e-3 * outputs[1].norm()
    sys.stdout.write("passed\n")
    dist.destroy_process_group()

"""What the tests on an NVIDIA GPU share."""

import pytest
import torch

import longfold as lf

NEEDS_CUDA = pytest.mark.skipif(
    not torch.cuda.is_available() or all(device.backend != "cuda" for device in lf.devices()),
    reason="no CUDA GPU, or PyTorch or Longfold was built without CUDA",
)

SLOW_CYCLES = 400_000_000  # A kernel of about 0.2 s.


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to("cuda", dtype)


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())

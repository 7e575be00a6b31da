"""Tells when a call must go through its PyTorch operator. Other calls skip the dispatcher, which takes longer."""

import sys

from longfold._arrays import Array, is_torch


def is_traced(array: Array) -> bool:
    """Whether torch.compile or torch.export is following this tensor.

    The caller then imports `longfold.ops`. torch.compile runs an import for real, so a first call may be compiled.
    """
    return is_torch(array) and bool(sys.modules["torch"].compiler.is_compiling())

"""The names of the package, which loads them at their first use."""

from longfold._attention import attention, merge
from longfold._basis_attention import basis_attention
from longfold._cache import Cache, Sequence, load
from longfold._codec import Codec
from longfold._core import FORMATS, DeviceError
from longfold._delta_rule import gated_delta_rule, gated_delta_rule_backward
from longfold._device import Device, devices
from longfold._errors import FileError
from longfold._paged import DeviceTensor, PagedBatch, PagedKernels
from longfold._rope import Rope

__all__ = [
    "FORMATS",
    "Cache",
    "Codec",
    "Device",
    "DeviceError",
    "DeviceTensor",
    "FileError",
    "PagedBatch",
    "PagedKernels",
    "Rope",
    "Sequence",
    "attention",
    "basis_attention",
    "devices",
    "gated_delta_rule",
    "gated_delta_rule_backward",
    "load",
    "merge",
]

"""Long-context attention over compressed KV caches, on CPUs and GPUs."""

from longfold._cache import Cache, Sequence
from longfold._codec import Codec
from longfold._core import FORMATS, DeviceError
from longfold._device import Device, devices

__all__ = ["FORMATS", "Cache", "Codec", "Device", "DeviceError", "Sequence", "devices"]

"""The clocks of NVIDIA's GPUs, from the driver's own library. Starting nvidia-smi would outlast a timing."""

import ctypes
from functools import cache

_LIBRARY = "libnvidia-ml.so.1"
_MULTIPROCESSOR_CLOCK = 1


def highest_mhz() -> int | None:
    return max(_clocks("nvmlDeviceGetClockInfo"), default=None)


def is_at_peak() -> bool:
    """Whether all the GPUs are known to be, since any of them may be the one under test."""
    clocks, peaks = _clocks("nvmlDeviceGetClockInfo"), _clocks("nvmlDeviceGetMaxClockInfo")
    return bool(clocks and peaks) and min(clocks) >= 0.98 * max(peaks)


def is_idling() -> bool:
    """Whether all the GPUs are known to be further below their peak than heavy work would hold them."""
    clocks, peaks = _clocks("nvmlDeviceGetClockInfo"), _clocks("nvmlDeviceGetMaxClockInfo")
    return bool(clocks and peaks) and max(clocks) < 0.75 * min(peaks)


def _clocks(query: str) -> list[int]:
    library, count = _library(), ctypes.c_uint()
    if library is None or library.nvmlDeviceGetCount_v2(ctypes.byref(count)) != 0:
        return []
    clocks = []
    for index in range(count.value):
        gpu, mhz = ctypes.c_void_p(), ctypes.c_uint()
        is_open = library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(gpu)) == 0
        if is_open and library[query](gpu, _MULTIPROCESSOR_CLOCK, ctypes.byref(mhz)) == 0:
            clocks.append(mhz.value)
    return clocks


@cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    return library if library.nvmlInit_v2() == 0 else None

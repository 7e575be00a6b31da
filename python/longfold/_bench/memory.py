"""The resident memory of this process, on Linux with glibc."""

import ctypes
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")
_PEAK_RESET = Path("/proc/self/clear_refs")


def can_measure() -> bool:
    return platform.libc_ver()[0] == "glibc" and _PEAK_RESET.exists()


def resident_bytes() -> int:
    """Without the free blocks that the allocator keeps, whose reuse would not show."""
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def with_extra_peak(work: Callable[[], _T]) -> tuple[_T, int]:
    """The result of `work`, and how far the resident memory rose while it ran."""
    before = resident_bytes()
    _PEAK_RESET.write_text("5")
    result = work()
    return result, max(_status_bytes("VmHWM") - before, 0)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])

"""Warming up, taking a median, and noting the GPU's clock."""

import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

_ROUNDS = 15


@dataclass(frozen=True)
class Timing:
    name: str
    microseconds: float
    bytes: int  # Of the cache that one call reads.
    error: float
    host_microseconds: float | None = None  # To hand one call to a GPU.
    clock_mhz: int | None = None


def median_seconds(measure: Callable[[], float], warm_up_seconds: float, on_gpu: bool) -> tuple[float, int | None]:
    """The median of `measure()`, and an NVIDIA GPU's clock under that load. A GPU idles through short bursts."""
    until = time.perf_counter() + warm_up_seconds
    while time.perf_counter() < until:
        measure()
    seconds = statistics.median(measure() for _ in range(_ROUNDS))
    if not on_gpu:
        return seconds, None
    with ThreadPoolExecutor(1) as pool:
        clock = pool.submit(_nvidia_clock_mhz)
        while not clock.done():
            measure()
    return seconds, clock.result()


def _nvidia_clock_mhz() -> int | None:
    if shutil.which("nvidia-smi") is None:
        return None
    query = ["nvidia-smi", "--query-gpu=clocks.sm", "--format=csv,noheader,nounits"]
    clocks = subprocess.run(query, capture_output=True, text=True, check=False).stdout.split()
    return max((int(clock) for clock in clocks if clock.isdigit()), default=None)

"""Warming up, taking a median, and noting the GPU's clock."""

import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from longfold import Device

SHORT_WARM_UP_SECONDS = 0.2

_ROUNDS = 15
_SLOW_ROUNDS = 3  # Of a call that takes more than `_SLOW_SECONDS`.
_SLOW_SECONDS = 2


@dataclass(frozen=True)
class Timing:
    name: str
    microseconds: float
    bytes: int  # Of the cache that one call reads.
    error: float
    host_microseconds: float | None = None  # To hand one call to a GPU.
    clock_mhz: int | None = None


def warm_up_seconds(device: Device) -> float:
    return SHORT_WARM_UP_SECONDS if device.backend == "cpu" or device.is_software else 2.0


def median_seconds(measure: Callable[[], float], warm_up: float, on_gpu: bool) -> tuple[float, int | None]:
    """The median of `measure()`, and an NVIDIA GPU's clock under that load. A GPU idles through short bursts."""
    until = time.perf_counter() + warm_up
    while time.perf_counter() < until:
        measure()
    rounds = [measure() for _ in range(_SLOW_ROUNDS)]
    if min(rounds) <= _SLOW_SECONDS:
        rounds += [measure() for _ in range(_ROUNDS - _SLOW_ROUNDS)]
    seconds = statistics.median(rounds)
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

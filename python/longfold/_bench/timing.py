"""Warming up, and taking a median."""

import itertools
import math
import statistics
import time
from collections.abc import Callable

from longfold import Device
from longfold._bench import clock

SHORT_WARM_UP_SECONDS = 0.2
MOST_CALLS_PER_ROUND = 24

_ROUNDS = 15
_LEAST_ROUNDS = 3  # Once they have taken `_SLOW_SECONDS`.
_SLOW_SECONDS = 3
_ROUND_SECONDS = 0.01
_WARM_GPU_SECONDS = 0.05
_IDLING_GPU_SECONDS = 6


def warm_up_seconds(device: Device) -> float:
    """A GPU stays at its idle clock through short bursts."""
    return SHORT_WARM_UP_SECONDS if device.backend == "cpu" or device.is_software else 2.0


def median_seconds(measure: Callable[[], float], warm_up: float, on_gpu: bool) -> tuple[float, int | None]:
    """The median of `measure()`, and an NVIDIA GPU's clock under that load. At its peak, the warm-up ends early."""
    seconds = _warm_median(measure, warm_up, on_gpu)
    if on_gpu and clock.is_idling():  # The clock follows the load late, so it may fall after a short warm-up.
        seconds = _warm_median(measure, _IDLING_GPU_SECONDS, on_gpu)
    return seconds, clock.highest_mhz() if on_gpu else None


def _warm_median(measure: Callable[[], float], warm_up: float, on_gpu: bool) -> float:
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < warm_up:
        if on_gpu and elapsed > _WARM_GPU_SECONDS and clock.is_at_peak():
            break
        measure()
    until = time.perf_counter() + _SLOW_SECONDS
    rounds = [measure() for _ in range(_LEAST_ROUNDS)]
    while len(rounds) < _ROUNDS and time.perf_counter() < until:
        rounds.append(measure())
    return statistics.median(rounds)


def host_seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Rounds:
    """Each call of this runs `call` on the next few of `copies` under `stopwatch`, and returns the seconds of one.

    A round has `calls` calls if that is given, or else enough to outweigh its own start.
    """

    def __init__(
        self,
        call: Callable[[int], object],
        copies: int,
        stopwatch: Callable[[Callable[[], None]], float] = host_seconds,
        *,
        calls: int | None = None,
        before: Callable[[], None] = lambda: None,
    ) -> None:
        self._call, self._copies, self._stopwatch = call, itertools.cycle(range(copies)), stopwatch
        self._fixed_calls, self._calls, self._before = calls, calls or 1, before
        self.host_seconds: list[float] = []  # That each call took to return.

    def __call__(self) -> float:
        self._before()
        seconds = self._stopwatch(self._run) / self._calls
        enough = math.ceil(_ROUND_SECONDS / max(seconds, _ROUND_SECONDS / MOST_CALLS_PER_ROUND))
        self._calls = self._fixed_calls or enough
        return seconds

    def _run(self) -> None:
        for copy in itertools.islice(self._copies, self._calls):
            start = time.perf_counter()
            self._call(copy)
            self.host_seconds.append(time.perf_counter() - start)

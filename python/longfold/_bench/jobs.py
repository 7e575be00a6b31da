"""What a contestant hands in for a case of attention, and what timing it yields."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from longfold._bench.timing import Rounds, median_seconds


class UnsupportedError(Exception):
    """A peer cannot run here, or not in this way on this shape."""


@dataclass(frozen=True)
class Timing:
    name: str
    microseconds: float
    bytes: int  # That one call reads of keys and values.
    error: float
    host_microseconds: float | None  # To hand one call to a GPU.
    clock_mhz: int | None

    @property
    def gb_per_second(self) -> float:
        return self.bytes / self.microseconds / 1e3


@dataclass(frozen=True)
class Job:
    """A call that has been checked, and is ready to be timed."""

    bytes: int
    error: float
    measure: Callable[[], float]

    def time(self, name: str, warm_up_seconds: float, on_gpu: bool) -> Timing:
        seconds, clock = median_seconds(self.measure, warm_up_seconds, on_gpu)
        host = None
        if on_gpu and isinstance(self.measure, Rounds):
            host = 1e6 * statistics.median(self.measure.host_seconds)
        return Timing(name, 1e6 * seconds, self.bytes, self.error, host, clock)


# A row's name, and what prepares its job. Of several entries with one name, the fastest counts.
Entry: TypeAlias = tuple[str, Callable[[], Job]]

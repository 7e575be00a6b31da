"""Checks and times any implementation of the delta rule, in one way for all."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from numpy.typing import NDArray

from longfold._bench import memory
from longfold._bench.delta_workload import Answers, Arrays, Variant, make_arrays
from longfold._bench.timing import SHORT_WARM_UP_SECONDS, median_seconds
from longfold._bench.workload import Shape, copies_to_rotate

Tensors = dict[str, Any]  # Of a contestant's own kind, named as in `Arrays` and `Answers`.

_STEPS_PER_ROUND = 24


class GateRefusedError(Exception):
    """A contestant can make this call only without g, which is less work."""


class Contestant(Protocol):
    name: str
    on_gpu: bool
    warm_up_seconds: float
    leeway: float  # A factor on the bounds of its errors.

    def load(self, array: NDArray[Any], /) -> Any: ...
    def read(self, tensor: Any, /) -> NDArray[Any]: ...
    def forward(self, inputs: Tensors, /) -> Tensors: ...
    def forward_and_backward(self, inputs: Tensors, /) -> Tensors: ...
    def step(self, inputs: Tensors, /) -> Tensors: ...
    def time(self, work: Callable[[], None], /) -> float: ...


@dataclass(frozen=True)
class DeltaTiming:
    name: str
    work: str
    tokens: int
    error: float
    extra_bytes: int | None  # The rise of the peak memory over one call on the CPU, results included.
    microseconds: float = 0
    host_microseconds: float | None = None  # To hand one call to a GPU.
    clock_mhz: int | None = None


class _Job:
    """One kind of call, checked and ready to be timed."""

    def __init__(
        self,
        contestant: Contestant,
        work: str,
        call: Callable[[Tensors], Tensors],
        copies: list[Tensors],
        answers: Answers,
        tokens: int,
    ) -> None:
        self._contestant, self._call, self._copies = contestant, call, itertools.cycle(copies)
        if contestant.on_gpu or work == "decode" or not memory.can_measure():
            results, extra_bytes = call(copies[0]), None
        else:
            results, extra_bytes = memory.with_extra_peak(lambda: call(copies[0]))
        error = answers.checked_error(contestant.name, results, contestant.read, contestant.leeway)
        self._checked = DeltaTiming(contestant.name, work, tokens, error, extra_bytes)

    def time(self, warm_up_seconds: float) -> DeltaTiming:
        calls = _STEPS_PER_ROUND if self._checked.work == "decode" else 1
        host_seconds = []

        def one_round() -> None:
            for inputs in itertools.islice(self._copies, calls):
                start = time.perf_counter()
                self._call(inputs)
                host_seconds.append(time.perf_counter() - start)

        on_gpu = self._contestant.on_gpu
        seconds, clock = median_seconds(lambda: self._contestant.time(one_round) / calls, warm_up_seconds, on_gpu)
        host = 1e6 * statistics.median(host_seconds) if on_gpu else None
        return replace(self._checked, microseconds=1e6 * seconds, host_microseconds=host, clock_mhz=clock)


def time_delta_rule(
    contestant: Contestant, shapes: Sequence[Shape], dtype: str, variant: Variant
) -> Iterator[DeltaTiming]:
    """A decoding step, then the forward pass and both passes at each shape. The shapes differ only in their tokens.

    The variant's rows are those of the step, and its samples those of the passes.
    """
    if not contestant.on_gpu:  # What a library sets up once is not the memory of a call.
        contestant.forward_and_backward(
            _loaded(contestant, make_arrays(replace(shapes[0], tokens=2), dtype, Variant()))
        )
    jobs = _prepare(contestant, replace(shapes[0], tokens=1), dtype, variant, {"decode": contestant.step})
    passes = {"forward": contestant.forward, "fwd+bwd": contestant.forward_and_backward}
    for shape in shapes:
        jobs += _prepare(contestant, shape, dtype, replace(variant, rows=1), passes)
        # Timings follow each other without a pause, so a GPU needs its long warm-up only before the first.
        yield jobs.pop(0).time(contestant.warm_up_seconds)
        while jobs:
            yield jobs.pop(0).time(SHORT_WARM_UP_SECONDS)


def _prepare(
    contestant: Contestant, shape: Shape, dtype: str, variant: Variant, calls: dict[str, Callable[[Tensors], Tensors]]
) -> list[_Job]:
    arrays = make_arrays(shape, dtype, variant)
    answers = Answers(arrays, dtype)
    count = copies_to_rotate(sum(x.nbytes for name, x in arrays.items() if name != "grad_out"), at_least=1)
    copies = [_loaded(contestant, arrays) for _ in range(count)]

    def job(work: str, call: Callable[[Tensors], Tensors]) -> _Job:
        try:
            return _Job(contestant, work, call, copies, answers, shape.tokens)
        except GateRefusedError:
            if variant.has_gate:
                raise
            ungated = [{name: x for name, x in inputs.items() if name != "g"} for inputs in copies]
            undecayed = Answers(arrays | {"g": 0 * arrays["g"]}, dtype)
            return _Job(contestant, f"{work}, no g", call, ungated, undecayed, shape.tokens)

    return [job(work, call) for work, call in calls.items()]


def _loaded(contestant: Contestant, arrays: Arrays) -> Tensors:
    return {name: contestant.load(x) for name, x in arrays.items()}

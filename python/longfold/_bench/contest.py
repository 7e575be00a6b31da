"""Times Longfold and its peers side by side, case by case."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from longfold import Device, DeviceError, _core
from longfold._bench import llama_cpp
from longfold._bench.cases import Case
from longfold._bench.jobs import Entry, Job, Timing, UnsupportedError
from longfold._bench.timing import SHORT_WARM_UP_SECONDS, Rounds, warm_up_seconds
from longfold._bench.workload import WrongResultError
from longfold._device import open_device

_READ_BYTES = 2**30


def _pytorch_entries(case: Case, device: Device) -> list[Entry]:
    if find_spec("torch") is None:
        raise UnsupportedError("torch is not installed")
    from longfold._bench import pytorch

    return pytorch.entries(case, device)


def _flashinfer_entries(case: Case, device: Device) -> list[Entry]:
    if device.backend == "cpu" or case.queries > 1:
        return []
    if find_spec("flashinfer") is None:
        raise UnsupportedError("flashinfer-python is not installed")
    from longfold._bench import flashinfer_peer

    return flashinfer_peer.entries(case, device)


_Entries = Callable[[Case, Device], list[Entry]]
_PAGED_PEERS: dict[str, _Entries] = {"FlashInfer": _flashinfer_entries}  # Only these take rows of unequal length.
_PEERS = {"PyTorch": _pytorch_entries, "llama.cpp": llama_cpp.entries, **_PAGED_PEERS}


@dataclass(frozen=True)
class Result:
    case: Case
    ours: list[Timing]
    peers: list[Timing]

    @property
    def best_peer(self) -> Timing | None:
        return min(self.peers, key=lambda timing: timing.microseconds, default=None)

    def of_format(self, name: str) -> Timing | None:
        return next((timing for timing in self.ours if timing.name == name), None)


class Contest:
    """A row that fails is left out, and the others go on."""

    def __init__(self, device: Device, ours: Callable[[Case], list[Entry]], with_peers: bool) -> None:
        self._device, self._ours, self._with_peers = device, ours, with_peers
        self._on_gpu = device.backend != "cpu"
        self.missing: dict[str, str] = {}  # The reason, by name.
        self.failures: list[str] = []

    def read_bandwidth(self) -> float | None:
        """In GB/s."""
        native = open_device(self._device)
        try:
            probe = _core.ReadProbe(native, _READ_BYTES)
            probe.check()
        except (DeviceError, MemoryError) as error:
            self.missing["read bandwidth"] = str(error)
            return None
        job = Job(probe.bytes, 0, Rounds(lambda _: probe.read(), 1, native.time))
        return job.time("read", warm_up_seconds(self._device), self._on_gpu).gb_per_second

    def run(self, case: Case) -> Result:
        ours, peers = self._ours(case), []
        for name, entries in (_PAGED_PEERS if case.other_tokens else _PEERS).items() if self._with_peers else ():
            try:
                peers += entries(case, self._device)
            except UnsupportedError as reason:
                self.missing[name] = str(reason)

        jobs: Iterable[tuple[str, Job]] = self._prepare(case, ours + peers)
        if self._on_gpu:  # Timings without a pause between them keep it warm. The CPU holds one job at a time.
            jobs = list(jobs)
        best: dict[str, Timing] = {}
        for name, job in jobs:
            timing = job.time(name, SHORT_WARM_UP_SECONDS if best else warm_up_seconds(self._device), self._on_gpu)
            best[name] = min(timing, best.get(name, timing), key=lambda each: each.microseconds)
            del job
        return Result(case, *([best[name] for name in dict(entries) if name in best] for entries in (ours, peers)))

    def _prepare(self, case: Case, entries: list[Entry]) -> Iterator[tuple[str, Job]]:
        refusals: dict[str, list[str]] = {}
        for name, prepare in entries:
            try:
                yield name, prepare()
            except UnsupportedError as reason:
                refusals.setdefault(name, []).append(str(reason))
            except (WrongResultError, DeviceError, MemoryError, ValueError) as error:
                self.failures.append(f"{name} at {case}: {error}")
        for name, reasons in refusals.items():
            if len(reasons) == sum(name == each for each, _ in entries):
                self.missing[f"{name} at {case}"] = reasons[0]

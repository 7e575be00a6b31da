"""Longfold as a contestant: the default hot tier and the merge included, with the inputs already on the device."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from longfold import Cache, Device, Rope, _core, _options
from longfold._bench.cases import STREAMS, Answers, Case, Inputs, make_inputs
from longfold._bench.jobs import Entry, Job
from longfold._bench.timing import Rounds
from longfold._bench.workload import Floats, WrongResultError, copies_to_rotate
from longfold._device import open_device
from longfold._formats import PAGE_TOKENS

ERROR_BOUND = 2e-3  # For float16 queries.

_LOSS_BOUND = 1.02  # Times the loss of the float64 encoder,
_LOSS_TOKENS = 512  # over this many tokens.
_CHECKING_THREADS = 4  # Each holds the streams in float64.
_MAX_PIECE_ELEMENTS = 2**26  # What any GPU can bind.
_SCORES = _options.scores(None, None, None, False)

_Piece = tuple[_core.Tensor, _core.Tensor]  # Keys and values.


@dataclass(frozen=True)
class Decoded:
    """What attention sees of the streams, and their bytes in the cache."""

    k: Floats
    v: Floats
    nbytes: int


@dataclass(frozen=True)
class _Expected:
    answers: Answers
    layer_bytes: int

    def checked_error(self, out: _core.Tensor) -> float:
        return self.answers.checked_error(out.numpy(), ERROR_BOUND)


class Ours:
    """Heads are encoded each on its own, so a small cache of the streams alone tells what a large one holds."""

    def __init__(self, device: Device, formats: list[str], chunk: int | None, encodes: bool) -> None:
        self._device, self._formats, self._chunk, self._encodes = device, formats, chunk, encodes
        self._streams: Loader | None = None
        self._decoded: dict[str, Decoded] = {}

    def entries(self, case: Case) -> list[Entry]:
        chunk = min(self._chunk or case.tokens, max(_MAX_PIECE_ELEMENTS // (case.kv_heads * case.head_dim), 1))
        streams = Loader(Case(max(case.stored_tokens, 1), STREAMS, STREAMS, case.head_dim), self._device, chunk)
        if streams != self._streams:
            self._streams, self._decoded = streams, {}
        loader = Loader(case, self._device, chunk)

        def expect(name: str) -> _Expected:
            decoded = self._decoded[name] = self._decoded.get(name) or streams.decoded(name)
            return _Expected(loader.answers(decoded), decoded.nbytes * case.batch * case.kv_heads // STREAMS)

        prepare = _encoding if self._encodes else _attending
        with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            return [(name, partial(prepare, loader, name, pool.submit(expect, name))) for name in self._formats]


@dataclass(frozen=True)
class Loader:
    """Puts a case's tokens on a device, and into caches `chunk` at a time."""

    case: Case
    device: Device | str
    chunk: int

    @cached_property
    def native(self) -> _core.Device:
        return open_device(self.device)

    @cached_property
    def inputs(self) -> Inputs:
        return make_inputs(self.case)

    @cached_property
    def q(self) -> _core.Tensor:
        return self.native.upload(np.array(self.inputs.q))

    @cached_property
    def stored(self) -> list[_Piece]:
        return self.upload_stored()

    def upload_stored(self) -> list[_Piece]:
        end = self.case.stored_tokens
        return [self.upload(np.arange(first, min(first + self.chunk, end))) for first in range(0, end, self.chunk)]

    def upload(self, tokens: np.ndarray) -> _Piece:
        k, v = (self.native.upload(x[tokens[:, None], self.case.streams]) for x in (self.inputs.k, self.inputs.v))
        return k, v

    def cache(self, name: str, layers: int) -> _core.Cache:
        # Without a RoPE, the kernel of a basis format would skip its angles.
        geometry = layers, self.case.kv_heads, self.case.head_dim
        return Cache(*geometry, keys=name, values=name, rope=Rope(), device=self.device)._native

    def sequences(self, cache: _core.Cache) -> list[_core.Sequence]:
        return [cache.sequence() for _ in range(self.case.batch)]

    def decoded(self, name: str) -> Decoded:
        cache = self.cache(name, layers=1)
        sequence = cache.sequence()
        _fill([sequence], 0, self.stored)
        k, v = (x.numpy() for x in sequence.read(0))
        return Decoded(k, v, cache.nbytes)

    def answers(self, decoded: Decoded) -> Answers:
        k, v = decoded.k, decoded.v
        if self.case.append:  # The new tokens are attended at their full precision.
            stored = self.case.stored_tokens
            k, v = (np.concatenate((x[:stored], new[stored:])) for x, new in ((k, self.inputs.k), (v, self.inputs.v)))
        return Answers(self.case, Inputs(self.inputs.q, k, v))


def _fill(sequences: list[_core.Sequence], layer: int, pieces: list[_Piece]) -> None:
    for k, v in pieces:
        for sequence in sequences:
            sequence.append(layer, k, v, [])


def _attending(loader: Loader, name: str, expecting: Future[_Expected]) -> Job:
    case, expected = loader.case, expecting.result()
    new_bytes = case.f16_bytes(case.tokens - case.stored_tokens)
    layers = copies_to_rotate(expected.layer_bytes + new_bytes)
    cache = loader.cache(name, layers)
    sequences = loader.sequences(cache)
    for layer in range(layers):
        _fill(sequences, layer, loader.stored)
    size = cache.nbytes // layers + new_bytes
    q, counts = loader.q, [case.queries] * case.batch

    if not case.append:

        def attend(layer: int) -> _core.Tensor:
            return cache.attend(layer, sequences, counts, q, True, _SCORES)[0]

        return Job(size, expected.checked_error(attend(layers - 1)), Rounds(attend, layers, loader.native.time))

    # A round appends a page's worth of tokens to forks. The layers start at staggered lengths, so that it also fills
    # and encodes a page, as a model's layer does in so many steps.
    calls = math.ceil(PAGE_TOKENS / case.queries)
    for layer in range(layers):
        if lead := layer * math.ceil(calls / layers) * case.queries % PAGE_TOKENS:
            _fill(sequences, layer, [loader.upload(np.arange(lead) % case.tokens)])
    k, v = loader.upload(np.tile(np.arange(case.stored_tokens, case.tokens), case.batch))
    forks: list[_core.Sequence] = []

    def fork() -> None:
        forks[:] = [sequence.fork() for sequence in sequences]

    def step(layer: int) -> _core.Tensor:
        return cache.step(layer, forks, counts, q, k, v, _SCORES, [])[0]

    fork()
    error = expected.checked_error(step(0))
    return Job(size, error, Rounds(step, layers, loader.native.time, calls=calls, before=fork))


def _encoding(loader: Loader, name: str, expecting: Future[_Expected]) -> Job:
    case = loader.case
    _check_loss(Case(min(case.tokens, _LOSS_TOKENS), STREAMS, STREAMS, case.head_dim), loader.device, name)
    count = copies_to_rotate(replace(case, batch=1).f16_bytes(case.tokens), at_least=1)
    copies = [loader.stored, *(loader.upload_stored() for _ in range(count - 1))]
    cache = loader.cache(name, layers=1)
    sequences = loader.sequences(cache)

    def start_afresh() -> None:
        sequences[:] = loader.sequences(cache)

    def encode(copy: int) -> None:
        _fill(sequences, 0, copies[copy])

    encode(0)
    out, _ = cache.attend(0, sequences, [case.queries] * case.batch, loader.q, True, _SCORES)
    error = expecting.result().checked_error(out)
    rounds = Rounds(encode, count, loader.native.time, calls=1, before=start_afresh)
    return Job(case.f16_bytes(case.tokens), error, rounds)


def _check_loss(case: Case, device: Device | str, name: str) -> None:
    """Attention over what a cache holds would also be right if its encoder had stored nonsense."""

    def loss(loader: Loader) -> float:
        decoded = loader.decoded(name)
        return float(np.linalg.norm([decoded.k - loader.inputs.k, decoded.v - loader.inputs.v]))

    found, least = (loss(Loader(case, each, case.tokens)) for each in (device, "reference"))
    if not found <= _LOSS_BOUND * least:
        raise WrongResultError(f"the encoder's error is {found:.3g}, where the float64 encoder's is {least:.3g}")

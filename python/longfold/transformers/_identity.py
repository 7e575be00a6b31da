"""Tells which model a module is now: a digest of its weights, its active adapters and its settings.

Hashing every weight takes as long as many decoding steps. So the digest of each weight is kept, and is worked out again
once the weight shows a change. PyTorch counts the writes to a tensor, except those through `.data`, which only the
numbers themselves show.
"""

import enum
import hashlib
import itertools
import json
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from longfold.transformers import _rope
from longfold.transformers._checksums import quick_checksums, tensor_digest
from longfold.transformers._fingerprint import main_settings, settings
from longfold.transformers._survey import Survey, original_constants
from longfold.transformers._wrappers import uncompiled

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_GLANCED_NUMBERS = 8
_COLUMNS_WORTH_A_SCAN = 64


class Look(enum.Enum):
    """How closely to examine a model. Each look checks what PyTorch knows of every weight of the base model."""

    GLANCE = enum.auto()  # Also one layer of adapters and a few numbers of one weight, others each time.
    SAMPLE = enum.auto()  # Also all adapters, and of every weight a number from each row and each column.
    SCAN = enum.auto()  # A quick checksum of every number, which takes about as long as a decoding step.
    WHOLE = enum.auto()  # The digest of every weight, afresh.

    @classmethod
    def for_pass(cls, held: int, columns: int) -> "Look":
        """The closest that costs little beside the pass. The first pass settles whose tokens the cache holds."""
        if not held or columns >= _COLUMNS_WORTH_A_SCAN:
            return cls.SCAN
        return cls.GLANCE if columns == 1 else cls.SAMPLE


class _Known(NamedTuple):
    """Of one weight."""

    sample: int
    checksum: int
    digest: bytes


class _Reading:
    """A module's digest, and what is needed to notice that it no longer holds."""

    def __init__(self, module: Any, earlier: "_Reading | None", look: Look) -> None:
        self._survey = survey = Survey(module)
        self.settings, self.row_adapters = settings(module), survey.row_adapters
        self._constants = survey.read_constants()
        self._ropes = [(weakref.ref(rotary), prefix) for _, rotary, prefix in _rope.rotaries(module)]
        self._rope_numbers = self._read_ropes(_rope.numbers_in_use)
        self._lasting_numbers = self._read_ropes(_rope.lasting_numbers)
        self._places = [place for places in survey.everything for place in places.weight_places]
        self._indices: dict[object, torch.Tensor] = earlier._indices if earlier else {}
        weights = [table[key] for table, key in self._places]
        self._glances, self._turns = list(map(self._glance, weights)), itertools.count()
        signs = [(id(weight), weight.is_inference() or weight._version, weight.dtype) for weight in weights]
        known: dict[object, _Known] = earlier._known if earlier else {}
        self._weights = self._read(weights, [known.get(sign) for sign in signs], look)
        self._known: dict[object, _Known] = dict(zip(signs, self._weights, strict=True))
        names = [name for places in survey.everything for name in places.names]
        digests = [(name, own.digest) for name, own in zip(names, self._weights, strict=True)]
        # These may not fit in memory together, and a glance loads none that it knows.
        for name, (store, key) in survey.offloaded.items():
            if (own := known.get(name)) is None or look is not Look.GLANCE:
                (own,) = self._read([store[key]], [own], look)
            self._known[name] = own
            digests.append((name, own.digest))
        digest = hashlib.sha256(json.dumps(main_settings(module) | survey.adapter_settings, sort_keys=True).encode())
        for name, of_weight in sorted(digests, key=operator.itemgetter(0)):
            digest.update(name.encode() + of_weight)
        all_settings = self.settings | _edits(module, self._constants)
        others = json.dumps([all_settings, sorted(map(json.dumps, self._lasting_numbers))], sort_keys=True)
        self.digest = f"{digest.hexdigest()}-{hashlib.sha256(others.encode()).hexdigest()}"

    def holds(self, look: Look) -> bool:
        survey = self._survey
        if (numbers := self._read_ropes(_rope.numbers_in_use)) != self._rope_numbers:  # Some RoPEs change their own.
            if self._read_ropes(_rope.lasting_numbers) != self._lasting_numbers:
                return False
            self._rope_numbers = numbers
        if look is not Look.GLANCE:
            is_in_place = not survey.offloaded and all(places.are_unchanged() for places in survey.everything)
            if not is_in_place or survey.read_constants() != self._constants:
                return False
            weights = [table[key] for table, key in self._places]
            if look is Look.SAMPLE:
                return self._sample(weights) == [own.sample for own in self._weights]
            return _checksums(weights) == [own.checksum for own in self._weights]
        # PEFT switches and trains all its layers together, so that any one of them shows it.
        turn = next(self._turns)
        if survey.adapters and not survey.adapters[turn % len(survey.adapters)].are_unchanged():
            return False
        if not self._places:
            return survey.base.are_unchanged()
        table, key = self._places[turn := turn % len(self._places)]
        if not survey.base.are_unchanged() or (weight := table.get(key)) is None:
            return False
        return self._glance(weight) == self._glances[turn]

    def _read(self, weights: list[torch.Tensor], earlier: list[_Known | None], look: Look) -> list[_Known]:
        """What is known of each weight is kept, unless this look shows a change."""
        samples = self._sample(weights)
        kept = {at: own for at, own in enumerate(earlier) if own and own.sample == samples[at]}
        scanned = [at for at in range(len(weights)) if look is Look.SCAN or at not in kept]
        for at, checksum in zip(scanned, _checksums([weights[at] for at in scanned]), strict=True):
            if at not in kept or kept[at].checksum != checksum:
                kept[at] = _Known(samples[at], checksum, b"".join(map(tensor_digest, _parts(weights[at]))))
        return [kept[at] for at in range(len(weights))]

    def _read_ropes(self, read: Callable[[Any, str], object]) -> list[object]:
        return [(rotary := reference()) and read(rotary, prefix) for reference, prefix in self._ropes]

    def _glance(self, weight: torch.Tensor) -> list[float]:
        part = _parts(weight)[0]
        return part.take(self._diagonal(part, _GLANCED_NUMBERS)).tolist()

    @torch.no_grad()
    def _sample(self, weights: list[torch.Tensor]) -> list[int]:
        """A hash of each weight's sample. The samples of one device and type come to the host together."""
        groups = defaultdict(list)
        for index, weight in enumerate(weights):
            for part in _parts(weight):
                groups[part.device, part.dtype].append((index, part.take(self._diagonal(part))))
        hashes = [0] * len(weights)
        for group in groups.values():
            data, start = torch.cat([sample for _, sample in group]).cpu().view(torch.uint8).numpy(), 0
            for index, sample in group:
                hashes[index] = hash((hashes[index], data[start : start + sample.nbytes].tobytes()))
                start += sample.nbytes
        return hashes

    def _diagonal(self, tensor: torch.Tensor, length: int | None = None) -> torch.Tensor:
        """The flat indices of a diagonal that wraps around, by default until it has met every index of every axis."""
        key = tensor.shape, tensor.device, length
        if key not in self._indices:
            steps = torch.arange(length or max(tensor.shape, default=1), device=tensor.device)
            flat = torch.zeros_like(steps)
            for size in tensor.shape:
                flat = flat * size + steps % size
            self._indices[key] = flat
        return self._indices[key]


def _edits(module: Any, constants: dict[str, str]) -> dict[str, str]:
    """Those that a user has changed. The others must not count: their names are Transformers' to change."""
    if (admission := vars(module).get("_longfold")) is None:
        return {}
    if admission.constants is None:
        admission.constants = original_constants(module)
    return {name: value for name, value in constants.items() if admission.constants.get(name, value) != value}


def _checksums(weights: list[torch.Tensor]) -> list[int]:
    parts = list(map(_parts, weights))
    found = iter(quick_checksums([part for own in parts for part in own]))
    return [hash(tuple(itertools.islice(found, len(own)))) for own in parts]


def _parts(weight: Any) -> list[torch.Tensor]:
    """The plain tensors that hold a weight's numbers. A quantized weight may have several, and of any type."""
    if hasattr(weight, "__tensor_flatten__"):
        inner = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
        return [part for x in inner if isinstance(x, torch.Tensor) and x.numel() for part in _parts(x)]
    if weight.dtype in _FLOATS:
        return [weight]
    data = weight.detach().flatten().view(torch.uint8)
    return [data.view(-1, 256) if len(data) % 256 == 0 else data]  # Rows keep its sample short.


_readings: weakref.WeakKeyDictionary[torch.nn.Module, _Reading] = weakref.WeakKeyDictionary()


@uncompiled
def model_digest(module: torch.nn.Module, look: Look) -> str:
    """The same for the same model in any process and on any device.

    Its first part covers the weights, the adapters and the main settings, and its second all settings and the RoPEs.
    """
    reading = None if look is Look.WHOLE else _readings.get(module)
    if reading is None or not reading.holds(look) or (look is not Look.GLANCE and reading.settings != settings(module)):
        reading = _readings[module] = _Reading(module, reading, look)
    return reading.digest


def row_adapters(module: torch.nn.Module, rows: int) -> list[str]:
    """As of the latest digest: the adapter of each of `rows`, if the call under way names one for each. Else empty."""
    names = _readings[module].row_adapters
    return names and [names[row * len(names) // rows] for row in range(rows)]  # `generate` repeats them for its beams.

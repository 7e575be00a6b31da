"""Tells which model a module is now: a digest of its weights, its active adapters and its settings.

Reading every weight takes as long as many decoding steps. So the digest of each weight is kept, and is worked out again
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
from collections.abc import Iterator
from typing import Any

import torch

from longfold.transformers._checksums import tensor_digest
from longfold.transformers._fingerprint import settings

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WRAPPED = ("base_layer", "original_module", "_orig_mod")  # Where PEFT and torch.compile keep the module they wrap.
_SWITCHES = ("disable_adapters", "active_adapters", "merged_adapters", "scaling", "_forward_pre_hooks")
_VERSION = operator.attrgetter("_version")


class Look(enum.Enum):
    """How far to read the numbers of weights that PyTorch takes to be unchanged."""

    GLANCE = enum.auto()  # The sample of one weight, another each time.
    SAMPLE = enum.auto()  # Of every weight, a number from each row and each column.
    WHOLE = enum.auto()


class _Survey:
    """Where a module's weights and adapters are, in lists that are quick to compare with the module later."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.names: list[str] = []
        self.adapter_settings: dict[str, object] = {}
        # A place is a module's dictionary and a name in it. Holding the weights themselves would keep replaced ones.
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._is_weight: list[bool] = []
        self._owners: list[torch.nn.Module] = []
        self._switches: list[str] = []
        self._visit(root, "")
        members = self._members()
        self._ids = list(map(id, members))
        weights = list(itertools.compress(members, self._is_weight))
        self._is_counted = [not weight.is_inference() for weight in weights]
        self._is_plain = [not hasattr(weight, "__tensor_flatten__") for weight in weights]
        self._stamps = self._stamp(weights)
        self._positions = [x.copy() if isinstance(x, list | dict) else x for x in self._switch_positions()]

    def weights(self) -> list[torch.Tensor]:
        return list(itertools.compress(self._members(), self._is_weight))

    def unchanged_weights(self) -> list[torch.Tensor] | None:
        """None if anything was replaced, moved, written to or switched since the survey."""
        members = self._members()
        if list(map(id, members)) != self._ids or self._switch_positions() != self._positions:
            return None
        weights = list(itertools.compress(members, self._is_weight))
        return weights if self._stamp(weights) == self._stamps else None

    def _members(self) -> list[Any]:
        return list(map(dict.get, self._tables, self._keys))

    def _stamp(self, weights: list[torch.Tensor]) -> list[int]:
        return [
            *map(_VERSION, itertools.compress(weights, self._is_counted)),
            *map(torch.Tensor.data_ptr, itertools.compress(weights, self._is_plain)),
        ]

    def _switch_positions(self) -> list[Any]:
        return list(map(getattr, self._owners, self._switches))

    def _visit(self, module: Any, path: str) -> None:
        by_adapter = self._visit_adapters(module, path) if hasattr(module, "adapter_layer_names") else ()
        for table in (module._parameters, module._buffers, module._modules):
            for key in table:
                if key not in by_adapter and key not in module._non_persistent_buffers_set:
                    self._add(table, key, path if key in _WRAPPED else f"{path}.{key}")

    def _add(self, table: dict[str, Any], key: str, path: str) -> None:
        member = table[key]
        is_weight = isinstance(member, torch.Tensor) and not member.is_meta and member.numel() > 0
        self._tables.append(table)
        self._keys.append(key)
        self._is_weight.append(is_weight)
        if is_weight:
            self.names.append(path)
        elif isinstance(member, torch.nn.Module):
            self._visit(member, path)

    def _visit_adapters(self, layer: Any, path: str) -> tuple[str, ...]:
        """Of a layer of PEFT, only the adapters in use count, whatever their names. Returns its members by adapter."""
        if layer.disable_adapters and getattr(layer, "merged", False):
            layer.unmerge()  # As its forward pass is about to.
        switches = [name for name in _SWITCHES if hasattr(layer, name)]
        self._owners += [layer] * len(switches)
        self._switches += switches
        in_use = [] if layer.disable_adapters or getattr(layer, "merged", False) else layer.active_adapters
        for hook in layer._forward_pre_hooks.values():  # They carry `adapter_names=`, an adapter for each row.
            if by_row := getattr(hook, "keywords", {}).get("adapter_names"):
                in_use = list(by_row)
        kinds = (*layer.adapter_layer_names, *layer.other_param_names)
        for kind, (index, adapter) in itertools.product(kinds, enumerate(in_use)):
            members, name = getattr(layer, kind, {}), f"{path}.{kind}.{index}"
            if adapter not in members:
                continue
            if isinstance(members, torch.nn.Module):
                tables = members._modules, members._parameters, members._buffers
                self._add(next(table for table in tables if adapter in table), adapter, name)
            elif isinstance(members[adapter], int | float):
                self.adapter_settings[name] = float(members[adapter])
        return kinds


class _Reading:
    """A module's digest, and what is needed to notice that it no longer holds."""

    def __init__(self, module: Any, survey: _Survey, earlier: "_Reading | None") -> None:
        self.survey, weights = survey, survey.weights()
        self._indices: dict[object, torch.Tensor] = earlier._indices if earlier else {}
        self._samples = self._sample(weights)
        self._turns = itertools.cycle(range(len(weights)))
        signs = [
            (id(weight), weight.is_inference() or weight._version, weight.dtype, sample)
            for weight, sample in zip(weights, self._samples, strict=True)
        ]
        known = earlier._digests if earlier else {}
        self._digests: dict[object, bytes] = {
            sign: known.get(sign) or b"".join(map(tensor_digest, _parts(weight)))
            for sign, weight in zip(signs, weights, strict=True)
        }
        digest = hashlib.sha256(json.dumps(settings(module) | survey.adapter_settings, sort_keys=True).encode())
        for name, sign in sorted(zip(survey.names, signs, strict=True), key=operator.itemgetter(0)):
            digest.update(name.encode() + self._digests[sign])
        self.digest = digest.hexdigest()

    def holds(self, look: Look) -> bool:
        weights = self.survey.unchanged_weights()
        if weights is None:
            return False
        chosen = slice(turn := next(self._turns), turn + 1) if look is Look.GLANCE else slice(None)
        return self._sample(weights[chosen]) == self._samples[chosen]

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

    def _diagonal(self, tensor: torch.Tensor) -> torch.Tensor:
        """The flat indices of a diagonal that wraps around until it has met every index of every axis."""
        key = tensor.shape, tensor.device
        if key not in self._indices:
            steps = torch.arange(max(tensor.shape, default=1), device=tensor.device)
            flat = torch.zeros_like(steps)
            for size in tensor.shape:
                flat = flat * size + steps % size
            self._indices[key] = flat
        return self._indices[key]


def _parts(weight: Any) -> Iterator[torch.Tensor]:
    """The plain tensors that hold a weight's numbers. A quantized weight may have several, and of any type."""
    if hasattr(weight, "__tensor_flatten__"):
        for inner in (getattr(weight, name) for name in weight.__tensor_flatten__()[0]):
            if isinstance(inner, torch.Tensor) and inner.numel():
                yield from _parts(inner)
    elif weight.dtype in _FLOATS:
        yield weight
    else:
        data = weight.detach().flatten().view(torch.uint8)
        yield data.view(-1, 256) if len(data) % 256 == 0 else data


_readings: weakref.WeakKeyDictionary[torch.nn.Module, _Reading] = weakref.WeakKeyDictionary()


def model_digest(module: torch.nn.Module, look: Look) -> str:
    """The same for the same model in any process and on any device."""
    reading = None if look is Look.WHOLE else _readings.get(module)
    if reading is None or not reading.holds(look):
        reading = _readings[module] = _Reading(module, _Survey(module), reading)
    return reading.digest

"""Where a module's weights and adapters are, in lists that are quick to compare with the module later."""

import copy
import itertools
import weakref
from typing import Any, TypeAlias

import torch

from longfold._core import stamp_of_members

_WRAPPED = ("base_layer", "original_module", "_orig_mod")  # Where PEFT and torch.compile keep the module they wrap.
_SWITCHES = ("disable_adapters", "active_adapters", "merged_adapters", "scaling", "_forward_pre_hooks")
_MODES = ("training", "gradient_checkpointing")  # The same model goes in and out of these.

# A weight that Accelerate keeps elsewhere: a mapping that loads it, and its key.
Offloaded: TypeAlias = tuple[Any, str]


class Places:
    """Entries in modules' dictionaries. Holding the weights themselves would keep replaced ones alive."""

    def __init__(self, adapter_layer: torch.nn.Module | None = None) -> None:
        self.names: list[str] = []  # Of the weights.
        self.weight_places: list[tuple[dict[str, Any], str]] = []
        self._adapter_layer = adapter_layer
        self._switches = [_copy(x) for x in self._read_switches()]
        self._tables: list[dict[str, Any]] = []
        self._has_version = b""  # For each member of the tables.
        self._stamp = 0

    def add(self, table: dict[str, Any], key: str, name: str) -> None:
        member = table[key]
        self._tables.append(table)
        if isinstance(member, torch.Tensor) and not member.is_meta and member.numel() > 0:
            self.names.append(name)
            self.weight_places.append((table, key))

    def close(self) -> None:
        """After the last `add`."""
        counted = {id(table[key]) for table, key in self.weight_places if not table[key].is_inference()}
        self._tables = list({id(table): table for table in self._tables}.values())
        self._has_version = bytes(id(member) in counted for table in self._tables for member in dict.values(table))
        self._stamp = stamp_of_members(self._tables, self._has_version)

    def are_unchanged(self) -> bool:
        """Whether nothing was replaced, written to or switched, as far as PyTorch and PEFT can tell."""
        try:
            stamp = stamp_of_members(self._tables, self._has_version)
            return stamp == self._stamp and self._read_switches() == self._switches
        except (AttributeError, RuntimeError):  # A weight has given way to something else.
            return False

    def _read_switches(self) -> list[Any]:
        return [] if self._adapter_layer is None else [getattr(self._adapter_layer, name, None) for name in _SWITCHES]


class Survey:
    def __init__(self, root: torch.nn.Module) -> None:
        self.base = Places()
        self.adapters: list[Places] = []  # Of each layer of PEFT.
        self.adapter_settings: dict[str, float] = {}
        self.row_adapters: list[str] = []
        self.offloaded: dict[str, Offloaded] = {}  # By name.
        self._by_stand_in: dict[int, Offloaded] = {}  # By the id of the tensor that the module has in its place.
        self._constants: dict[str, tuple[weakref.ref[Any], str]] = {}  # By name: a module, and its attribute.
        self._visit(root, "", self.base)
        self.everything = [self.base, *self.adapters]
        for places in self.everything:
            places.close()

    def read_constants(self) -> dict[str, str]:
        """What the layers took from the configuration when they were built. People edit these in place."""
        return {name: _spelled(getattr(module(), key, None)) for name, (module, key) in self._constants.items()}

    def _visit(self, module: Any, path: str, places: Places) -> None:
        if places is self.base:
            self._constants |= {f"{path}.{key}": (weakref.ref(module), key) for key in _constant_names(module)}
        self._by_stand_in |= _offloaded(module)
        by_adapter = self._visit_adapters(module, path) if hasattr(module, "adapter_layer_names") else ()
        for table in (module._parameters, module._buffers, module._modules):
            for key in table:
                if key not in by_adapter and key not in module._non_persistent_buffers_set:
                    self._add(table, key, path if key in _WRAPPED else f"{path}.{key}", places)

    def _add(self, table: dict[str, Any], key: str, path: str, places: Places) -> None:
        places.add(table, key, path)
        if id(table[key]) in self._by_stand_in:
            self.offloaded[path] = self._by_stand_in[id(table[key])]
        if isinstance(table[key], torch.nn.Module):
            self._visit(table[key], path, places)

    def _visit_adapters(self, layer: Any, path: str) -> tuple[str, ...]:
        """Only the adapters in use count, whatever their names. Returns the layer's members that go by adapter."""
        if layer.disable_adapters and getattr(layer, "merged", False):
            layer.unmerge()  # As its forward pass is about to.
        self.adapters.append(places := Places(layer))
        in_use = [] if layer.disable_adapters or getattr(layer, "merged", False) else layer.active_adapters
        for hook in layer._forward_pre_hooks.values():  # They carry `adapter_names=`, an adapter for each row.
            if by_row := getattr(hook, "keywords", {}).get("adapter_names"):
                in_use, self.row_adapters = sorted(set(by_row)), list(by_row)
                if len(in_use) > 1:  # Else they would look like adapters that all act on every row.
                    self.adapter_settings["by_row"] = 1.0
        kinds = (*layer.adapter_layer_names, *layer.other_param_names)
        for kind, (index, adapter) in itertools.product(kinds, enumerate(in_use)):
            members, name = getattr(layer, kind, {}), f"{path}.{kind}.{index}"
            if adapter not in members:
                continue
            if isinstance(members, torch.nn.Module):
                tables = members._modules, members._parameters, members._buffers
                self._add(next(table for table in tables if adapter in table), adapter, name, places)
            elif isinstance(members[adapter], int | float):
                self.adapter_settings[name] = float(members[adapter])
        return kinds


def original_constants(decoder: Any) -> dict[str, str]:
    """Those that its configuration gives a new decoder. Where that does not tell, they are as they are now."""
    present = Survey(decoder).read_constants()
    try:
        config = copy.deepcopy(getattr(decoder.config, "_viewed", decoder.config))
        config._attn_implementation = "eager"  # Another might fetch its kernels.
        with torch.device("meta"):
            twin = type(decoder)(config)
    except Exception:  # A model's own code may need more to be built.
        return present
    built = Survey(twin).read_constants()
    return {name: built.get(name) or value for name, value in present.items()}


def _constant_names(module: Any) -> list[str]:
    if "Rotary" in type(module).__name__ or isinstance(module, torch.nn.Dropout | torch.nn.Identity):
        return []  # A RoPE may change its own numbers, and has its own check.
    names = [key for key, x in vars(module).items() if (type(x) is float and "drop" not in key) or key == "top_k"]
    names += [key for key, x in vars(module).items() if type(x) is bool and key[0] != "_" and key not in _MODES]
    names += [key for key in module._non_persistent_buffers_set if getattr(module._buffers.get(key), "ndim", 1) == 0]
    is_activation = not (module._parameters or module._buffers or module._modules)
    return [*names, "__class__"] if is_activation else names


def _spelled(constant: Any) -> str:
    if isinstance(constant, torch.Tensor):  # As a weight counts, in bfloat16.
        return "" if constant.is_meta else str(constant.bfloat16().item())
    return constant.__name__ if isinstance(constant, type) else str(constant)


def _offloaded(module: Any) -> dict[int, Offloaded]:
    """The weights that the module's hooks load for each call."""
    outer = vars(module).get("_hf_hook")
    return {
        id(weight): (hook.weights_map, name)
        for hook in getattr(outer, "hooks", [outer])
        if getattr(hook, "offload", False)
        for members in (module.named_parameters, module.named_buffers)
        for name, weight in members(recurse=hook.place_submodules)
        if weight.is_meta and weight.numel()
    }


def _copy(value: Any) -> Any:
    return value.copy() if isinstance(value, list | dict) else value

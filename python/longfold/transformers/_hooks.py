"""The hooks and patches that a user has put into a model, and a digest that tells when they have changed."""

import dataclasses
import dis
import enum
import functools
import hashlib
import itertools
import pathlib
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from huggingface_hub.constants import HF_HUB_CACHE
from torch.nn.modules import module as nn_module
from torch.utils.hooks import RemovableHandle

from longfold.transformers._checksums import tensor_digest

# Their hooks and wrappers change no number, or only as the model's digest shows.
_HARMLESS_PACKAGES = ("transformers", "peft", "accelerate", "kernels", "longfold", "torch._dynamo", "torch.distributed")
# The global variables of the code in these are taken to be constants.
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), HF_HUB_CACHE)
_SPELLED_TYPES = (type(None), type(...), int, float, complex, str, bytes, slice, range, enum.Enum, pathlib.PurePath)
_MEMBERS_OF_ANY_MODULE = {*vars(torch.nn.Module()), "forward", "_old_forward", "_hf_hook", "_is_hf_initialized"}
_MOST_OBJECTS = 20_000  # That hooks may refer to.


@dataclasses.dataclass(frozen=True)
class Hooks:
    """Under which hooks a cache's tokens were computed. By default, there are no tokens yet."""

    digest: str | None = ""  # None if it is unknown, or not the same for all tokens.
    latest: str | None = None  # That of the newest tokens.
    registered: int = -1  # How many hooks this process had ever registered when that was taken.
    is_set: bool = False

    @classmethod
    def saved(cls, digest: str | None) -> "Hooks":
        return cls(digest, is_set=True)

    def continued(self, decoder: torch.nn.Module, looks_closely: bool) -> "Hooks":
        """With the tokens that the decoder is about to add. A step has time only to notice that a hook is new."""
        if not looks_closely and self.registered == RemovableHandle.next_id:
            return self
        now = hooks_digest(decoder)
        return Hooks(now if now == self.digest or not self.is_set else None, now, RemovableHandle.next_id, True)


def hooks_digest(root: torch.nn.Module) -> str | None:
    """Of the hooks, patches of `forward`, foreign modules and active dropout in a module, and all that they refer to.

    It is the same in any process. It is empty if there are none, and None if some value cannot be read.
    """
    modules = dict(root.named_modules())
    found: list[object] = [*nn_module._global_forward_pre_hooks.values(), *nn_module._global_forward_hooks.values()]
    kinds: list[Any] = list(dict.fromkeys(map(type, modules.values())))
    found += [kind.forward for kind in kinds if _is_patched(kind)]
    found += [(name, own) for name, module in modules.items() if (own := _additions(module))]
    if strangers := {kind for kind in kinds if _is_stranger(kind, type(root))}:
        found += [(name, *_plain_members(x)) for name, x in modules.items() if type(x) in strangers and _may_steer(x)]
    try:
        return _Closure(root, modules).digest(found) if found else ""
    except Exception:  # A user's object may raise anything as it is read.
        return None


def _is_stranger(kind: type, root: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package not in ("torch", root.__module__.partition(".")[0], *_HARMLESS_PACKAGES)


def _may_steer(module: torch.nn.Module) -> bool:
    """A library's module with none inside, such as a quantized projection, is known by its weights."""
    return bool(module._modules) or _is_users(sys.modules.get(type(module).__module__))


def _plain_members(module: Any) -> tuple[object, ...]:
    members = {name: x for name, x in vars(module).items() if name not in _MEMBERS_OF_ANY_MODULE}
    return (
        type(module),
        type(module).forward,
        members,
        [module._buffers[x] for x in sorted(module._non_persistent_buffers_set)],
    )


def _is_users(source: types.ModuleType | None) -> bool:
    path = getattr(source, "__file__", None)
    return source is None or source.__name__ == "__main__" or bool(path and not path.startswith(_LIBRARY_FOLDERS))


def _additions(module: Any) -> list[object]:
    """What runs in a call of the module, beside its class's `forward`."""
    found: list[object] = []
    for kind, hooks in (("before", module._forward_pre_hooks), ("after", module._forward_hooks)):
        if hooks:
            found += [(kind, hook) for hook in hooks.values() if not _is_harmless(hook)]
    if "forward" in (members := vars(module)) and "_orig_mod" not in module._modules:
        patches = [members[name] for name in ("forward", "_old_forward") if name in members]  # As Accelerate has it.
        found += [patch for patch in map(_unwrapped, patches) if not _is_own_forward(module, patch)]
        if (outer := members.get("_hf_hook")) is not None:
            found += [hook for hook in getattr(outer, "hooks", [outer]) if not _is_harmless(hook)]
    if module.training and isinstance(module, torch.nn.modules.dropout._DropoutNd) and module.p:
        found.append(module.p)
    return found


def _is_own_forward(module: Any, call: Any) -> bool:
    if isinstance(call, functools.partial) and call.args == (module,) and not call.keywords:
        call = types.MethodType(call.func, module)
    is_bound = isinstance(call, types.MethodType) and call.__self__ is module
    return is_bound and _unwrapped(call.__func__) is _unwrapped(type(module).forward)


def _is_patched(kind: Any) -> bool:
    """Whether a class has got its `forward` from elsewhere than its own source."""
    forward = _unwrapped(kind.forward)
    name = getattr(getattr(forward, "__code__", None), "co_qualname", "")
    if _is_known(forward) and not name.endswith(".forward"):  # A decorator that does not tell what it wraps.
        return False
    return all((home(forward), name) != (each.__module__, f"{each.__qualname__}.forward") for each in kind.__mro__)


def _unwrapped(call: Any) -> Any:
    """Without the decorators of the known packages. A bound method stays bound."""
    if isinstance(call, types.MethodType):
        return call
    return _unwrapped(call.__wrapped__) if _is_known(call) and hasattr(call, "__wrapped__") else call


def _is_known(function: Any) -> bool:
    return _is_harmless(function) or home(function).startswith("torch.")


def _is_harmless(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return f"{home(function)}.".startswith(tuple(f"{package}." for package in _HARMLESS_PACKAGES))


def home(function: Any) -> str:
    """The Python module that holds a callable's code. `functools.wraps` would falsify its `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


class _Closure:
    """All that some functions can reach: their code, their variables, and the members of the objects in those.

    Of the model, and of the user's classes and Python modules, only the members count whose names are in that code.
    """

    def __init__(self, root: torch.nn.Module, modules: dict[str, torch.nn.Module]) -> None:
        self._root = root
        self._labels: dict[int, object] = {id(module): name for name, module in modules.items()}  # Of what is seen.
        self._scopes: list[Any] = [table for x in modules.values() for table in (vars(x), x._buffers)]
        self._names: set[str] = set()
        # A list that the code only appends to, as a hook that watches does, is left out.
        self._appended: set[str] = set()
        self._used: set[str] = set()

    def digest(self, start: object) -> str:
        digest, objects, asked = hashlib.sha256(), [start], set[tuple[int, str]]()
        for index, each in enumerate(objects):  # It grows, and keeps each object alive so that no id is reused.
            label, members = self._describe(each)
            digest.update(repr(label).encode() + b"\0")
            objects += itertools.islice(members, _MOST_OBJECTS)
            if index + 1 == len(objects):
                names = self._names | self._used
                named = {(at, name) for at, scope in enumerate(self._scopes) for name in names & scope.keys()}
                for at, name in sorted(named - asked):
                    if not self._is_log(name, value := self._scopes[at][name]):
                        asked.add((at, name))
                        objects.append((name, value))
            if len(objects) > _MOST_OBJECTS:
                raise ValueError("too much to compare")
        return digest.hexdigest()

    def _describe(self, x: Any) -> tuple[object, Iterable[object]]:
        """What tells it from others, and the objects that it refers to."""
        if isinstance(x, (*_SPELLED_TYPES, torch.dtype, torch.device, np.generic)):
            return x, ()
        if id(x) in self._labels:
            return ("seen", self._labels[id(x)]), ()
        if not isinstance(x, tuple):
            self._labels[id(x)] = len(self._labels)
        if isinstance(x, torch.Tensor | np.ndarray):
            tensor = x if isinstance(x, torch.Tensor) else torch.tensor(x)
            return (tensor.shape, tensor.numel() and not tensor.is_meta and tensor_digest(tensor)), ()
        if isinstance(x, list | tuple | deque | dict):
            return (type(x).__name__, len(x)), x.items() if isinstance(x, dict) else x
        if isinstance(x, set | frozenset):
            return ("set", len(x)), sorted(x, key=repr)
        if isinstance(x, types.FunctionType):
            return "function", self._of_function(x)
        if isinstance(x, types.CodeType):
            return (x.co_code, x.co_names), x.co_consts
        if isinstance(x, types.MethodType | staticmethod | classmethod):
            return "method", (x.__func__, getattr(x, "__self__", None))
        if isinstance(x, property):
            return "property", (x.fget,)
        if isinstance(x, functools.partial):
            return "partial", (x.func, x.args, x.keywords)
        if isinstance(x, types.BuiltinFunctionType):
            return x.__qualname__, (x.__self__,) if isinstance(x.__self__, dict | torch.Tensor) else ()
        if isinstance(x, types.ModuleType | type):
            return x.__name__, self._of_scope(x)
        if isinstance(x, RemovableHandle) or type(x).__module__.startswith("longfold."):
            return type(x).__name__, ()
        if isinstance(x, torch.nn.Module) and any(each is self._root for each in x.modules()):
            self._scopes.append(vars(x))
            return "model", ()
        return "object", self._of_object(x)

    def _of_function(self, function: types.FunctionType) -> Iterator[object]:
        if _is_known(function):
            yield from (function.__code__.co_qualname, vars(function).get("__wrapped__"))
            return
        codes, names = [function.__code__], set[str]()
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            names |= {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
            for first, second in itertools.pairwise(dis.get_instructions(code)):
                if first.opname.startswith("LOAD") and isinstance(first.argval, str):
                    (self._appended if second.argval == "append" else self._used).add(first.argval)
        self._names |= names
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__, vars(function))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        yield from self._variables((name, cell.cell_contents) for name, cell in cells)
        if not function.__code__.co_filename.startswith(_LIBRARY_FOLDERS):
            scope = function.__globals__
            yield from self._variables((name, scope[name]) for name in sorted(names & scope.keys()))

    def _of_scope(self, x: types.ModuleType | type) -> Iterator[object]:
        if _is_users(sys.modules.get(x.__module__) if isinstance(x, type) else x):
            self._scopes.append(vars(x))
            yield from x.__bases__ if isinstance(x, type) else ()

    def _of_object(self, x: Any) -> Iterator[object]:
        """Raises TypeError if it keeps its state out of sight."""
        calls = (getattr(type(x), name, None) for name in ("__call__", "forward", "pre_forward", "post_forward"))
        own = [call for call in calls if isinstance(call, types.FunctionType)]
        for call in own:
            yield from self._of_function(call)
        yield type(x)
        yield from self._variables(vars(x).items())

    def _variables(self, pairs: Iterable[tuple[str, object]]) -> Iterator[object]:
        for name, value in pairs:
            if self._is_log(name, value):
                self._scopes.append({name: value})  # Code that is yet to be seen may read it.
            else:
                yield name, value

    def _is_log(self, name: str, value: object) -> bool:
        return isinstance(value, list) and name in self._appended and name not in self._used

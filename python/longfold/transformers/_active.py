"""Tells a model's layers that this thread's call is Longfold's. Transformers gives attention functions no cache.

Each module that takes a cache gets a view of its configuration, which names Longfold's attention and masks during such
a call. The configuration itself, which other models may share and `save_pretrained` writes, is never touched.
"""

import contextvars
import copy
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig

_T = TypeVar("_T")

_CACHE_PARAMETERS = ("cache", "past_key_values", "layer_past", "cache_params")

# The batch that this thread's forward pass is extending, or an observer. Each has the name of an `implementation`.
active_batch: contextvars.ContextVar[Any] = contextvars.ContextVar("active_batch", default=None)


class _Traced(threading.local):
    """What torch.compile has in place of `active_batch`. It cannot set that, and older releases cannot read it."""

    def __init__(self) -> None:
        self.batch: Any = None  # Of a pass that it traces.
        self.outer_batch: Any = None  # Of a pass that runs as usual, but for some compiled layers.


traced = _Traced()


def active() -> Any:
    if traced.batch is not None:
        return traced.batch
    return traced.outer_batch if torch.compiler.is_dynamo_compiling() else active_batch.get()


def call_with(batch: Any, call: Callable[[], _T]) -> _T:
    """The batch lies in a context of the call's own, so that no interrupt can leave it active."""
    context, earlier = contextvars.copy_context(), active_batch.get()
    context.run(active_batch.set, batch)
    try:
        traced.outer_batch = batch
        result = context.run(call)
        traced.outer_batch = earlier  # An interrupt could skip this in a `finally`.
    except BaseException:
        traced.outer_batch = earlier
        raise
    return result


def parameter_names(module: torch.nn.Module) -> tuple[str, ...]:
    """Of its class's `forward`, without `self`."""
    return _parameter_names(type(module).forward)


@functools.cache
def _parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)[1:]


def cache_parameter(module: torch.nn.Module) -> str | None:
    return next((name for name in _CACHE_PARAMETERS if name in parameter_names(module)), None)


def install_views(modules: list[Any]) -> None:
    for module in modules:
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = _view(config)


def uninstall_views(modules: list[Any]) -> None:
    for module in modules:
        if isinstance(config := vars(module).get("config"), _View):
            module.config = config._viewed


class _View:
    """The first base of a subclass of a configuration's class. Its instances share that configuration's `__dict__`."""

    _viewed: Any

    def __getattribute__(self, name: str) -> Any:
        """Each layer of a step asks for the name, and the configuration's own lookup goes through several functions."""
        if name == "_attn_implementation" and (batch := active()) is not None:
            return batch.implementation
        return super().__getattribute__(name)

    def __copy__(self) -> Any:
        return copy.copy(self._viewed)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _view, (self._viewed,)


def _view(config: Any) -> Any:
    if isinstance(config, _View):
        return config
    text_config = vars(config).get("text_config")
    kind: Any = type(config)
    view: Any = object.__new__(_view_type(kind, isinstance(text_config, PreTrainedConfig)))
    object.__setattr__(view, "__dict__", vars(config))
    object.__setattr__(view, "_viewed", config)
    if isinstance(text_config, PreTrainedConfig):
        object.__setattr__(view, "_text_view", _view(text_config))
    return view


@functools.cache
def _view_type(kind: Any, has_text_config: bool) -> type:
    """It has the name of `kind`, by which Transformers looks configurations up."""
    members = {
        "__slots__": ("_viewed", "_text_view"),
        "__module__": kind.__module__,
        "__init__": kind.__init__,
        "__eq__": PreTrainedConfig.__eq__,
    }
    if has_text_config:  # A multimodal model may build its decoder's masks.
        members["text_config"] = property(lambda view: view._text_view, _set_text_config)
    return type(kind.__name__, (_View, kind), members)


def _set_text_config(view: Any, config: Any) -> None:
    vars(view)["text_config"] = config
    object.__setattr__(view, "_text_view", _view(config) if isinstance(config, PreTrainedConfig) else config)

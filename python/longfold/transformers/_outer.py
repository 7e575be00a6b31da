"""What the modules around the decoder know of a call, and do not pass on to it."""

import abc
import contextvars
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import Cache

from longfold.transformers import _pictures
from longfold.transformers._cache import CompressedCache, cache_among
from longfold.transformers._wrappers import ForwardWrapper

_T = TypeVar("_T")
_R = TypeVar("_R")

# `logits_to_keep` of the model's head. Without a head the caller sees no predictions, which is as good as one.
logits_to_keep: contextvars.ContextVar[int | torch.Tensor] = contextvars.ContextVar("logits_to_keep", default=1)
# The ids and the pictures' marks from which a multimodal model has made the decoder's embeddings.
embedded_ids: contextvars.ContextVar[torch.Tensor | None] = contextvars.ContextVar("embedded_ids", default=None)


def call_with(variable: contextvars.ContextVar[_T], value: _T, call: Callable[[], _R]) -> _R:
    """The value lies in a context of the call's own, so that no interrupt can leave it set."""
    context = contextvars.copy_context()
    context.run(variable.set, value)
    return context.run(call)


def call_alone(call: Callable[[], _R]) -> _R:
    """A call of the decoder that is no part of the outer call under way."""
    return call_with(logits_to_keep, 1, lambda: call_with(embedded_ids, None, call))


def scored_columns(width: int) -> int:
    """How far back from the last of `width` new columns the caller will see predictions."""
    kept = logits_to_keep.get()
    if isinstance(kept, torch.Tensor):
        return width - min(torch.arange(width)[kept.cpu()].flatten().tolist(), default=width)
    return kept or width


class _HeadForward(ForwardWrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.by_name(args, kwargs)
        if cache_among(arguments) is None:
            return self.__wrapped__(*args, **kwargs)
        if len({id(value) for value in arguments.values() if isinstance(value, Cache)}) > 1:
            raise ValueError(
                "the model was given two caches, and would ignore one; PEFT's prefix tuning, which adds its own, "
                "is not served"
            )
        return call_with(logits_to_keep, arguments.get("logits_to_keep", 0), lambda: self.__wrapped__(*args, **kwargs))


class ForwardInTurn(ForwardWrapper, abc.ABC):
    """A call with our cache goes to `_forward`, within the cache's turn. Any other is left alone."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.by_name(args, kwargs)
        cache = cache_among(arguments)
        if cache is None:
            return self.__wrapped__(*args, **kwargs)
        return cache._in_turn(lambda: self._forward(cache, arguments))

    @abc.abstractmethod
    def _forward(self, cache: CompressedCache, arguments: dict[str, Any]) -> Any: ...


class _MultimodalForward(ForwardInTurn):
    """Takes positions from the cache's rows. The model would take them from its latest call, whatever the cache."""

    def _forward(self, cache: CompressedCache, arguments: dict[str, Any]) -> Any:
        token_ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        inputs, contents = token_ids if embeddings is None else embeddings, cache._batch.contents
        if inputs is None or inputs.ndim < 2:
            return self.__wrapped__(**arguments)  # It is refused further in.
        rows, width = inputs.shape[:2]
        has_pictures = token_ids is not None and _pictures.are_given(arguments)
        if has_pictures and arguments.get("position_ids") is None:
            if arguments.get("mm_token_type_ids") is None:
                raise ValueError("the pictures' positions need mm_token_type_ids, which the processor returns")
            starts = contents.next_positions(rows)
            arguments["position_ids"] = _pictures.positions(self.module, arguments["input_ids"], arguments, starts)
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = contents.default_positions(rows, width, inputs.device)

        prompt = cache._generation.marked_prompt if cache._generation else None
        if embeddings is not None:
            marked = None
        elif prompt is not None and contents.length < prompt.shape[1]:  # `generate` has encoded the pictures already.
            part = prompt[:, contents.length : contents.length + width].repeat_interleave(rows // len(prompt), dim=0)
            marked = torch.cat([part.to(inputs.device), inputs[:, part.shape[1] :]], dim=1)
        else:
            marked = _pictures.with_marks(self.module, inputs, arguments) if has_pictures else inputs
        return call_with(embedded_ids, marked, lambda: self.__wrapped__(**arguments))


def install(model: Any) -> None:
    if _pictures.has_vision(model.base_model):
        _MultimodalForward.install(model.base_model)
    if "logits_to_keep" in inspect.signature(type(model).forward).parameters:
        _HeadForward.install(model)


def uninstall(model: Any) -> None:
    _HeadForward.uninstall(model)
    _MultimodalForward.uninstall(model.base_model)

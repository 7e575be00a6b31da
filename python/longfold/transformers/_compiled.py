"""A forward pass within torch.compile's graph. The host's work before, in and after the layers is three operators.

Each of them changes the batch's handle, as far as PyTorch knows, which keeps them in order. A lock cannot be held from
one operator to the next, so a pass that another thread has cut into raises an error.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from longfold.transformers._active import traced
from longfold.transformers._batch import Batch
from longfold.transformers._cache import CompressedCache, caches
from longfold.transformers._states import States

_T = TypeVar("_T")

NO_BACKWARD_PASS = "Longfold's cache has no backward pass; compute gradients without it"

_forwards: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)


@dataclasses.dataclass
class Call:
    """One call of a `forward` with Longfold's cache."""

    cache: CompressedCache
    arguments: dict[str, Any]
    held: int  # The cache's length.
    rows: int
    width: int
    is_known: bool  # Whether the tokens, embeddings, pictures and positions are all that its keys depend on.
    ends_prompt: bool


def register(forward: Any) -> Tensor:
    """A handle by which an operator finds the wrapper."""
    _forwards[number := next(_numbers)] = forward
    return torch.tensor(number, device="cpu")


def run_pass(forward: Any, call: Call, run_layers: Callable[[], _T]) -> _T:
    batch, kept = call.cache._batch, call.arguments.get("logits_to_keep")
    tensors = {name: x.detach() for name, x in call.arguments.items() if isinstance(x, Tensor)}
    is_known = call.is_known and (call.cache._generation is not None or not call.arguments.get("mm_encoder_outputs"))
    facts = call.held, call.rows, call.width, is_known, call.ends_prompt, kept if isinstance(kept, int) else 0
    _begin(batch.handle, forward.handle, " ".join(tensors), list(tensors.values()), *facts)
    traced.batch = batch
    try:
        result = run_layers()
    finally:
        traced.batch = None
    states = {
        f"{back} {kind} {key[0]} {key[1]}": x.detach()
        for back, each in [(0, batch.states), *batch.states.earlier.items()]
        for kind, by_key in [("convolution", each.convolution), ("recurrent", each.recurrent)]
        for key, x in by_key.items()
    }
    _finish(batch.handle, ",".join(states), list(states.values()))
    batch.states = States()
    return result


def attend(batch: Batch, layer: int, is_shared: bool, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    """`options` are the mask, the scale, the softcap and the sink logits."""
    mask, scale, softcap, sinks = options
    tensors = [None if x is None else x.detach() for x in (q, k, v, mask, sinks)]
    out: Tensor = _attend(batch.handle, layer, is_shared, *tensors, scale, softcap)
    return _without_gradient(out, q, k, v) if torch.is_grad_enabled() else out


def _in_own_pass(handle: Tensor, work: Callable[[Batch], _T]) -> _T:
    cache = caches[int(handle)]

    def checked() -> _T:
        if not cache._batch.is_in_own_pass:
            raise ValueError("another thread has used the cache during a forward pass of a compiled model")
        try:
            return work(cache._batch)
        except BaseException:
            cache._batch.settle()
            raise

    return cache._turns.take(checked)


@torch.library.custom_op("longfold::begin_pass", mutates_args=("handle",), tags=_ON_THE_HOST)
def _begin(
    handle: Tensor,
    forward: Tensor,
    names: str,
    tensors: list[Tensor],
    held: int,
    rows: int,
    width: int,
    is_known: bool,
    ends_prompt: bool,
    logits_to_keep: int,
) -> None:
    cache = caches[int(handle)]
    arguments = {"logits_to_keep": logits_to_keep} | dict(zip(names.split(), tensors, strict=True))

    def begin() -> None:
        if held != cache._batch.length:
            raise ValueError("another thread has used the cache during a forward pass of a compiled model")
        _forwards[int(forward)].begin(Call(cache, arguments, held, rows, width, is_known, ends_prompt))
        if cache._batch.goes_row_by_row or cache._reads_padding():
            cache._batch.settle()
            raise ValueError(
                "this pass must go row by row, or ends a prompt with padding, which a model that is compiled as a "
                "whole cannot do; compile its layers instead"
            )

    cache._in_turn(begin)


@torch.library.custom_op("longfold::attend_in_pass", mutates_args=("handle",), tags=_ON_THE_HOST)
def _attend(
    handle: Tensor,
    layer: int,
    is_shared: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    def work(batch: Batch) -> Tensor:
        scores = scale, softcap, [] if sinks is None else batch.sink_logits(sinks)
        own = (x.clone() if x.shape[2] == 1 else x for x in (q, k, v))  # A step's measurement reads them at its end.
        return batch.attend(layer, is_shared, mask, scores, *own).contiguous()

    return _in_own_pass(handle, work)


@torch.library.custom_op("longfold::finish_pass", mutates_args=("handle",), tags=_ON_THE_HOST)
def _finish(handle: Tensor, names: str, tensors: list[Tensor]) -> None:
    states = States()
    for name, x in zip(filter(None, names.split(",")), tensors, strict=True):
        back, kind, layer, index = name.split()
        getattr(states.before(int(back)), kind)[int(layer), int(index)] = x.clone()  # The graph may reuse its memory.
    _in_own_pass(handle, lambda batch: batch.finish(states))


@torch.library.custom_op("longfold::without_gradient", mutates_args=())
def _without_gradient(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return out.clone()


@torch.library.custom_op("longfold::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    """torch.compile traces a backward pass whether or not one will run, so the error must come from an operator."""
    raise RuntimeError(NO_BACKWARD_PASS)


_begin.register_fake(lambda *arguments: None)
_finish.register_fake(lambda *arguments: None)
_attend.register_fake(lambda _, __, ___, q, k, v, *rest: q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]))
_without_gradient.register_fake(lambda out, *inputs: torch.empty_like(out))
_refuse_gradient.register_fake(lambda gradient, like: torch.empty_like(like))
_without_gradient.register_autograd(
    lambda ctx, gradient: (None, *(_refuse_gradient(gradient, x) for x in ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:]),
)

"""The attention function that Longfold registers with Transformers."""

from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface

from longfold._cache import Scores
from longfold.transformers._batch import Batch

IMPLEMENTATION = "longfold"

# The batch that this thread's forward pass is extending. Transformers does not give attention functions the cache.
active_batch: ContextVar[Batch | None] = ContextVar("active_batch", default=None)


class _StepWithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and stops a backward pass from skipping attention unnoticed."""

    @staticmethod
    def forward(
        ctx: Any, batch: Batch, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores
    ) -> torch.Tensor:
        return batch.step(layer, q, k, v, scores)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError("Longfold's cache has no backward pass; compute gradients without it")


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    batch = active_batch.get()
    if batch is None:
        raise ValueError(f"attn_implementation={IMPLEMENTATION!r} is not set by hand; use longfold.transformers.enable")
    if dropout:
        raise ValueError("Longfold does not serve attention dropout, which is for training; call model.eval()")
    if kwargs.get("position_bias") is not None:
        raise ValueError("Longfold's cache does not serve position_bias")
    window = batch.recipe.geometry.windows[module.layer_idx]
    if (asked := kwargs.get("sliding_window")) not in (None, window):
        raise ValueError(f"sliding_window is {asked}, but layer {module.layer_idx} of the cache was made for {window}")
    if key.dtype != value.dtype:  # Under autocast, RoPE leaves queries and keys in float32.
        query, key = query.to(value.dtype), key.to(value.dtype)
    sinks: Any = []
    if s_aux is not None:  # A list would wait for the GPU. Ranks compare theirs on the host.
        sinks = s_aux.detach() if s_aux.is_cuda and batch.recipe.group is None else s_aux.tolist()
    scores: Scores = scaling, softcap, sinks
    if torch.is_grad_enabled():
        return _StepWithoutGradient.apply(batch, module.layer_idx, query, key, value, scores), None
    return batch.step(module.layer_idx, query, key, value, scores), None


AttentionInterface.register(IMPLEMENTATION, _attend)

"""The attention function and the masks that Longfold registers with Transformers."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from longfold._cache import Scores
from longfold.transformers import _compiled, _latent
from longfold.transformers._active import active
from longfold.transformers._batch import Batch
from longfold.transformers._geometry import HEAD_STEP


class _WithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and stops a backward pass from skipping attention unnoticed."""

    @staticmethod
    def forward(ctx: Any, attend: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        return attend(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(_compiled.NO_BACKWARD_PASS)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    batch = active()
    if batch is None:
        raise ValueError("attn_implementation='longfold' is not set by hand; use longfold.transformers.enable")
    if dropout:
        raise ValueError("Longfold does not serve attention dropout, which is for training; call model.eval()")
    geometry, updated = batch.recipe.geometry, batch.updated
    batch.updated, batch.attended = None, batch.attended + 1
    layer = dict(geometry.shared).get(getattr(module, "layer_idx", None)) if updated is None else updated[0]
    if layer is None or (heads := geometry.heads[layer]) is None:
        raise ValueError("Longfold's cache does not serve cross-attention, or any keys that do not pass through it")
    if (asked := kwargs.get("sliding_window")) and asked != heads.window:
        raise ValueError(f"sliding_window is {asked}, but layer {layer} of the cache was made for {heads.window}")

    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    if heads.is_latent:
        _, latent, turned = updated
        keys_matrix, values_matrix = _latent.matrices(module, batch.latent_maker, query, latent, value.shape[3])
        query, key, value = _latent.absorbed(query, keys_matrix), torch.cat([latent, turned], dim=3), latent
    if key.dtype != value.dtype or query.dtype != value.dtype:  # Under autocast, RoPE leaves its results in float32.
        query, key = query.to(value.dtype), key.to(value.dtype)
    value_dim = value.shape[3]
    is_filled_up = key.shape[3] % HEAD_STEP or value_dim % HEAD_STEP
    if is_filled_up:
        query, key, value = (F.pad(x, (0, -x.shape[3] % HEAD_STEP)) for x in (query, key, value))

    if torch.compiler.is_compiling():
        arguments = layer, updated is None, query, key, value, attention_mask, scale, softcap, s_aux
        out = _compiled.attend(batch, *arguments)
    else:
        scores: Scores = scale, softcap, [] if s_aux is None else batch.sink_logits(s_aux)
        if torch.is_grad_enabled():
            attend = functools.partial(batch.attend, layer, updated is None, attention_mask, scores)
            out = _WithoutGradient.apply(attend, query, key, value)
        else:
            out = batch.attend(layer, updated is None, attention_mask, scores, query, key, value)
    if is_filled_up:
        out = out[..., :value_dim].contiguous()
    return _latent.expanded(out, values_matrix) if heads.is_latent else out, None


def _mask(
    batch_size: int,
    q_length: int,
    mask_function: Callable[..., torch.Tensor],
    device: torch.device,
    **_: Any,
) -> torch.Tensor | None:
    """Pages know the padding and the windows. This adds which new columns see the next, as within some pictures.

    It is [rows, 1, columns, 1], which a model passes on and slices as it would a mask.
    """
    batch = active()
    if not batch.may_see_ahead or q_length == 1:
        return None
    rows, columns = torch.arange(batch_size, device=device)[:, None], torch.arange(q_length - 1, device=device)[None]
    sees_next = mask_function(rows, rows.new_zeros(1, 1), columns, columns + 1).expand(batch_size, -1)
    is_causal = not torch.compiler.is_compiling() and not sees_next.any()
    return None if is_causal else F.pad(sees_next, (0, 1))[:, None, :, None]


AttentionInterface.register(Batch.implementation, _attend)
AttentionMaskInterface.register(Batch.implementation, _mask)

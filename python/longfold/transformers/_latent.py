"""Latent attention, as in DeepSeek V2 and V3: pages hold one latent a token, and it is never expanded.

The model would make each head's key and value from the latent by `kv_b_proj`, and add one turned part to all keys. That
is linear, so the keys' matrix goes into the queries, and the values' matrix is applied to the attention's output.
"""

import weakref
from typing import Any

import torch

from longfold.transformers._wrappers import uncompiled

_matrices: weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, torch.Tensor]] = weakref.WeakKeyDictionary()


def is_expanded_from(module: Any, latent: torch.Tensor, turned: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether attention has received what `kv_b_proj` makes of the two tensors that the cache was given."""
    projection = getattr(module, "kv_b_proj", None)
    if projection is None or latent.shape[1] != 1 or getattr(projection, "in_features", None) != latent.shape[3]:
        return False
    (rows, heads, tokens, _), plain = k.shape, k.shape[3] - turned.shape[3]
    expanded = projection(latent)
    if expanded.shape[3] != heads * (plain + v.shape[3]) or projection(torch.zeros_like(latent)).any():
        return False
    expanded = expanded.view(rows, tokens, heads, -1).transpose(1, 2)
    keys = torch.cat([expanded[..., :plain], turned.expand(-1, heads, -1, -1)], dim=3)
    return torch.equal(keys, k) and torch.equal(expanded[..., plain:], v)


def matrices(
    module: Any, maker: str | None, q: torch.Tensor, latent: torch.Tensor, value_dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of the keys and of the values, each [heads, dim, latent size]. `maker` is the model's digest."""
    projection = module.kv_b_proj
    is_plain = type(projection) is torch.nn.Linear and "forward" not in vars(projection)
    if is_plain and not (projection._forward_hooks or projection._forward_pre_hooks):
        weight = projection.weight
    else:
        weight = _matrix_of(projection, maker, latent)
    both = weight.view(q.shape[1], -1, latent.shape[3])
    return both[:, :-value_dim], both[:, -value_dim:]


def absorbed(q: torch.Tensor, keys_matrix: torch.Tensor) -> torch.Tensor:
    """From queries of the keys to queries of the latent and its turned part. Both are [rows, heads, tokens, dim]."""
    plain = keys_matrix.shape[1]
    return torch.cat([torch.einsum("bhtd,hdr->bhtr", q[..., :plain], keys_matrix), q[..., plain:]], dim=3)


def expanded(out: torch.Tensor, values_matrix: torch.Tensor) -> torch.Tensor:
    """From a sum of latents to the sum of their values. Both are [rows, tokens, heads, dim]."""
    return torch.einsum("bthr,hdr->bthd", out, values_matrix)


@uncompiled
@torch.no_grad()
def _matrix_of(projection: Any, maker: str | None, latent: torch.Tensor) -> torch.Tensor:
    """Of a projection with adapters, quantized weights or hooks: what it makes of each unit vector."""
    if any("adapter_names" in getattr(hook, "keywords", ()) for hook in projection._forward_pre_hooks.values()):
        raise ValueError("Longfold's cache does not serve adapter_names for adapters on kv_b_proj; use set_adapter")
    if any(x.training and x.p for x in projection.modules() if isinstance(x, torch.nn.Dropout)):
        maker = None  # An adapter's dropout gives another matrix each time.
    known, matrix = _matrices.get(projection, (None, latent))
    if maker is None or known != maker or (matrix.device, matrix.dtype) != (latent.device, latent.dtype):
        matrix = projection(torch.eye(latent.shape[3], dtype=latent.dtype, device=latent.device)).t().contiguous()
        if maker is not None:
            _matrices[projection] = maker, matrix
    return matrix

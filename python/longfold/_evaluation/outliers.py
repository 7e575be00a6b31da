"""Gives a model large or small key channels, as QK-norm weights and key biases do, and leaves its function as it is.

Both channels of a RoPE pair are multiplied in every key, and divided in every query. The factor is a power of two, so
not even a rounding changes. Only a quantizer can tell.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from longfold._evaluation.settings import Outliers


def channel_factors(outliers: Outliers, head_dim: int) -> torch.Tensor:
    if not outliers.pairs:
        most = round(math.log2(outliers.factor))
        powers = torch.randint(-most, most + 1, (head_dim // 2,), generator=torch.Generator().manual_seed(0))
        return powers.float().exp2().repeat(2)
    if max(outliers.pairs) >= head_dim // 2:
        raise ValueError(
            f"{outliers} names a RoPE pair that heads of {head_dim} lack: they have 0 to {head_dim // 2 - 1}"
        )
    factors = torch.ones(2, head_dim // 2)
    factors[:, list(outliers.pairs)] = outliers.factor
    return factors.flatten()


@contextmanager
def planted(model: Any, outliers: Outliers | None) -> Iterator[None]:
    """Raises ValueError if that would change the model's predictions."""
    if outliers is None:
        yield
        return
    layers = [each for each in model.modules() if all(hasattr(each, name) for name in ("q_proj", "k_proj", "head_dim"))]
    before = _sample_logits(model)
    _scale(layers, outliers, power=1)
    try:
        if not layers or not torch.allclose(_sample_logits(model), before, rtol=0, atol=1e-3):
            raise ValueError(
                "outliers need a model whose q_proj and k_proj go straight to a RoPE over whole heads, as in Llama"
            )
        yield
    finally:
        _scale(layers, outliers, power=-1)


@torch.no_grad()
def _scale(layers: list[Any], outliers: Outliers, power: int) -> None:
    for layer, factors in [(each, channel_factors(outliers, each.head_dim) ** power) for each in layers]:
        for projection, by in ((layer.k_proj, factors), (layer.q_proj, 1 / factors)):
            for weight in projection.parameters():  # Its matrix, and any bias.
                weight.view(-1, len(by), weight[0].numel()).mul_(by[:, None].to(weight))


@torch.no_grad()
def _sample_logits(model: Any) -> torch.Tensor:
    logits: torch.Tensor = model(torch.arange(8, device=model.device)[None], use_cache=False).logits
    return logits

"""How Longfold's own commands call a model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from longfold.transformers._active import cache_parameter

_PREFILL_CHUNK = 1024

Advance = Callable[[int], None]  # Told how many more tokens are done.


def cache_arguments(model: PreTrainedModel, cache: Cache) -> dict[str, Any]:
    """The keyword arguments that make `model`, or its `generate`, use `cache`."""
    return {str(cache_parameter(model)): cache, "use_cache": True}


def read_prompt(
    model: PreTrainedModel, token_ids: Sequence[int], cache: Cache, advance: Advance, chunk_size: int = _PREFILL_CHUNK
) -> None:
    """Add tokens to `cache`, in chunks that keep the activations small."""
    for start in range(0, len(token_ids), chunk_size):
        chunk = token_ids[start : start + chunk_size]
        with torch.inference_mode():
            model.base_model(torch.tensor([chunk], device=model.device), **cache_arguments(model, cache))
        advance(len(chunk))

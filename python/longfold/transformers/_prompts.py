"""Refuses a prompt that does not begin with the tokens in its cache.

`generate` skips as many tokens of a prompt as its cache holds, without looking at them, and the decoder sees only the
rest. So this check wraps `generate` itself.
"""

import functools
from typing import Any, TypeGuard

import torch

from longfold.transformers._batch import UNKNOWN_ID, Batch
from longfold.transformers._cache import cache_among


class _CheckedGenerate:
    """Stands in for a model's `generate`. It is a class, not a closure, so that a copied model gets its own."""

    def __init__(self, model: Any) -> None:
        self.replaced = vars(model).get("generate")  # Another library's wrapper, if there is one.
        self.__name__, self.__doc__ = "generate", model.generate.__doc__
        self.__wrapped__ = self.replaced or functools.partial(type(model).generate, model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = cache_among(kwargs)
        prompt = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        if cache is not None and kwargs.get("inputs_embeds") is None and _is_matrix(prompt):
            mask = kwargs.get("attention_mask")
            if not _is_matrix(mask) or mask.shape == prompt.shape:  # Under a longer mask, the prompt is all new.
                _require_cached_start(cache._batch, prompt)
        return self.__wrapped__(*args, **kwargs)


def _is_matrix(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and value.numel() > 0


def _require_cached_start(batch: Batch, prompt: torch.Tensor) -> None:
    copies, left_over = divmod(len(batch.rows), len(prompt))  # `generate` repeats each row for its beams or samples.
    if not batch.length or left_over:
        return
    given = prompt[:, : batch.length].cpu().repeat_interleave(copies, dim=0)
    cached = batch.token_ids[:, : given.shape[1]]
    is_token = torch.arange(given.shape[1]) >= torch.tensor(batch.padding)[:, None]
    differences = ((given != cached) & (cached != UNKNOWN_ID) & is_token).T.nonzero()
    if len(differences):
        column, row = differences[0].tolist()
        raise ValueError(
            f"the prompt does not continue the cached one: token {column} of row {row // copies} is "
            f"{int(given[row, column])}, but the cache holds {int(cached[row, column])}; call cache.reset() first, "
            f"or cache.crop({column - batch.length}) to keep what they share"
        )


def install(model: torch.nn.Module) -> None:
    if hasattr(model, "generate") and not isinstance(model.generate, _CheckedGenerate):
        vars(model)["generate"] = _CheckedGenerate(model)


def uninstall(model: torch.nn.Module) -> None:
    """Under another library's wrapper the check stays, which changes no call with another cache."""
    generate = vars(model).get("generate")
    if isinstance(generate, _CheckedGenerate):
        del vars(model)["generate"]
        if generate.replaced is not None:
            vars(model)["generate"] = generate.replaced

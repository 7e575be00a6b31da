"""What `generate` needs around it, to serve a cache that outlives the call. Calls with other caches pass through."""

from typing import Any, TypeGuard

import torch

from longfold.transformers._batch import UNKNOWN_ID, Batch
from longfold.transformers._cache import cache_among
from longfold.transformers._wrappers import MethodWrapper


class _Generate(MethodWrapper):
    """`generate` skips as many tokens of a prompt as its cache holds, and the decoder sees only the rest."""

    method = "generate"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = cache_among(kwargs)
        if cache is None:
            return self.__wrapped__(*args, **kwargs)
        prompt = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        embeddings, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
        if embeddings is None and _is_matrix(prompt):
            if not _is_matrix(mask) or mask.shape == prompt.shape:  # Under a longer mask, the prompt is all new.
                _require_cached_start(cache._batch, prompt)
            # The last token is never stored, but a draft from prompt lookup may reach past it.
            new_tokens = max(self._count(kwargs, "max_new_tokens") - 1, 0)
            new_tokens += self._count(kwargs, "prompt_lookup_num_tokens")
            cache._require_room((mask if _is_matrix(mask) else prompt).shape[1] + new_tokens)
        _restore_rotary_offset(self.model.base_model, cache._batch)
        given = prompt if embeddings is None else embeddings
        with cache._generating(prompts=len(given) if isinstance(given, torch.Tensor) else 1):
            return self.__wrapped__(*args, **kwargs)

    def _count(self, options: dict[str, Any], name: str) -> int:
        """A setting of this call, or 0."""
        configs = options.get("generation_config"), self.model.generation_config
        values = [options[name]] if name in options else [getattr(config, name, None) for config in configs]
        return next((value for value in values if value is not None), 0)


class _PrepareInputs(MethodWrapper):
    method = "prepare_inputs_for_generation"

    def __call__(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        cache = cache_among(kwargs)
        if cache is None:
            return self.__wrapped__(input_ids, *args, **kwargs)
        batch = cache._batch
        if batch.rows and len(input_ids) > len(batch.rows) and len(input_ids) % len(batch.rows) == 0:
            cache.batch_repeat_interleave(len(input_ids) // len(batch.rows))  # As `generate` has done with the prompt.
        is_all_given = kwargs.get("next_sequence_length") is None and input_ids.shape[1] > batch.length > 0
        if batch.draft_tokens is not None and is_all_given:  # Assisted decoding expects to start with an empty cache.
            kwargs["next_sequence_length"] = input_ids.shape[1] - batch.length

        inputs = self.__wrapped__(input_ids, *args, **kwargs)
        if cache_among(inputs) is None:  # Phi-3 drops its cache, to read all again with its RoPE for long texts.
            cache.reset()
            inputs |= {name: cache for name, value in kwargs.items() if value is cache}
        return inputs


def _restore_rotary_offset(base_model: Any, batch: Batch) -> None:
    """A multimodal model keeps how far images have shifted the positions of the last prompt, whatever its cache."""
    if hasattr(base_model, "rope_deltas") and len(batch.rows) == 1:
        offset = batch.next_rotary_position and batch.next_rotary_position - (batch.length - batch.padding[0])
        base_model.rope_deltas = torch.tensor([[offset]], device=base_model.device)


def _is_matrix(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and value.numel() > 0


def _require_cached_start(batch: Batch, prompt: torch.Tensor) -> None:
    """`generate` repeats each row for its beams or samples, and the prompt or the cache may be repeated already."""
    fewer, more = sorted((len(batch.rows), len(prompt)))
    if not batch.length or more % fewer:
        return
    given = prompt[:, : batch.length].cpu().repeat_interleave(more // len(prompt), dim=0)
    rows = torch.arange(more) // (more // len(batch.rows))
    cached = batch.token_ids[rows, : given.shape[1]]
    is_token = torch.arange(given.shape[1]) >= torch.tensor(batch.padding)[rows, None]
    differences = ((given != cached) & (cached != UNKNOWN_ID) & is_token).T.nonzero()
    if len(differences):
        column, row = differences[0].tolist()
        raise ValueError(
            f"the prompt does not continue the cached one: token {column} of row {row * len(prompt) // more} is "
            f"{int(given[row, column])}, but the cache holds {int(cached[row, column])}; {_remedy(batch, column)}"
        )
    if prompt.shape[1] <= batch.length:
        raise ValueError(
            f"generate needs a token that is not cached, but the prompt has {prompt.shape[1]} and the cache holds "
            f"{batch.length}; {_remedy(batch, prompt.shape[1] - 1)}"
        )


def _remedy(batch: Batch, kept: int) -> str:
    if batch.recipe.geometry.linear_layers:  # Their states cannot be cropped.
        return "call cache.reset() first"
    return f"call cache.reset() first, or cache.crop({kept - batch.length}) to keep what they share"


def install(model: torch.nn.Module) -> None:
    if hasattr(model, "generate"):
        _Generate.install(model)
        _PrepareInputs.install(model)


def uninstall(model: torch.nn.Module) -> None:
    _Generate.uninstall(model)
    _PrepareInputs.uninstall(model)

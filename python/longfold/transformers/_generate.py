"""What `generate` needs around it, to serve a cache that outlives the call. Calls with other caches pass through."""

import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F

from longfold.transformers import _adapters, _pictures, _prompts
from longfold.transformers._cache import CompressedCache, Generation, cache_among
from longfold.transformers._identity import Look
from longfold.transformers._marks import UNKNOWN, embedding_marks
from longfold.transformers._routing import has_token_types, text_decoder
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
        return cache._in_turn(lambda: cache._generate(*self._prepare(cache, args, kwargs)))

    def _prepare(
        self, cache: CompressedCache, args: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[Generation, Callable[[], Any]]:
        _adapters.refuse_prefix_tuning(self.model)
        decoder, contents = text_decoder(self.model), cache._batch.contents
        generation = Generation(decoder, cache._require_maker(decoder, Look.SAMPLE))
        token_ids = next((x for x in (*args[:1], *map(options.get, ("inputs", "input_ids"))) if x is not None), None)
        embeddings, mask = options.get("inputs_embeds"), options.get("attention_mask")
        is_prompt_remade = _adapters.depend_on_whole_prompt(self.model) or self._setting(options, "token_healing")
        if is_prompt_remade or (token_ids is None and embeddings is None):
            contents = contents.truncated(0)
        prompt = None
        if isinstance(embeddings, torch.Tensor) and embeddings.ndim == 3:
            prompt = embedding_marks(embeddings).cpu()
        elif _is_matrix(token_ids):
            prompt = token_ids.cpu().long()

        if prompt is not None and (mask is None or _is_matrix(mask)):
            columns = (prompt if mask is None else mask).shape[1]
            skipped = columns - prompt.shape[1]  # Under a longer mask, the prompt is all new.
            if embeddings is None and _pictures.has_vision(self.model.base_model) and _pictures.are_given(options):
                prompt = _pictures.with_marks(self.model.base_model, prompt, options, 0 if skipped else contents.length)
                generation.marked_prompt = F.pad(prompt, (skipped, 0), value=UNKNOWN)
            if has_token_types(decoder, options):
                prompt = torch.full_like(prompt, UNKNOWN)
            if mask is None or mask.shape == prompt.shape:
                pictured_ids = token_ids if generation.marked_prompt is not None else None
                contents, options = _prompts.fit(self.model, contents, prompt, pictured_ids, options)
            generation.prompts = len(prompt)
            # The last token is never stored, but a draft from prompt lookup may reach past it.
            new_tokens = max(self._setting(options, "max_new_tokens") - 1, 0)
            cache._require_room(columns + new_tokens + self._setting(options, "prompt_lookup_num_tokens"))
        generation.fitted = contents
        return generation, functools.partial(self.__wrapped__, *args, **options)

    def _setting(self, options: dict[str, Any], name: str) -> int:
        """A setting of this call, or 0."""
        configs = options.get("generation_config"), self.model.generation_config
        values = [options[name]] if name in options else [getattr(config, name, None) for config in configs]
        return next((value for value in values if value is not None), 0)


class _PreparePositions(MethodWrapper):
    """Each row goes on from its own last position. A multimodal model would take that from its latest call."""

    method = "_prepare_position_ids_for_generation"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.model = model

    def __call__(self, inputs_tensor: torch.Tensor, model_kwargs: dict[str, Any]) -> Any:
        cache, mask = cache_among(model_kwargs), model_kwargs.get("attention_mask")
        if cache is None or not _is_matrix(mask):
            return self.__wrapped__(inputs_tensor, model_kwargs)
        held, starts = cache._batch.length, cache._batch.contents.next_positions(len(mask))
        visible = mask.bool()
        shifts = torch.tensor(starts, device=mask.device) - visible[:, :held].sum(dim=1)
        text = (visible.cumsum(dim=1) - 1 + shifts[:, None]).masked_fill(~visible, 0)

        token_ids, width = model_kwargs.get("input_ids"), mask.shape[1] - held
        token_ids = token_ids if _is_matrix(token_ids) else inputs_tensor
        if not _pictures.has_vision(self.model.base_model) or not _is_matrix(token_ids) or width <= 0:
            return text
        spatial = _pictures.positions(self.model.base_model, token_ids[:, -width:], model_kwargs, starts)
        return text if spatial is None else torch.cat([text[None], F.pad(spatial.to(text), (held, 0))])


class _ExpandInputs(MethodWrapper):
    """It repeats pictures for beams by counting each row's picture tokens, which must leave out the cached ones."""

    method = "_expand_inputs_for_generation"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache, token_ids = cache_among(kwargs), kwargs.get("input_ids")
        prompt = cache._generation.marked_prompt if cache is not None and cache._generation else None
        if cache is None or prompt is None or token_ids is None:
            return self.__wrapped__(*args, **kwargs)
        uncached = token_ids[:, cache._batch.length - prompt.shape[1] :]
        repeated, others = self.__wrapped__(*args, **kwargs | {"input_ids": uncached})
        return token_ids.repeat_interleave(len(repeated) // len(token_ids), dim=0), others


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


class _GenerateBatch(MethodWrapper):
    method = "generate_batch"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if cache_among(kwargs) is not None:
            raise ValueError(
                'continuous batching (generate_batch, or cache_implementation="paged") has a cache of its own, and '
                "would ignore Longfold's; call generate with a left-padded batch"
            )
        return self.__wrapped__(*args, **kwargs)


def _is_matrix(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and value.numel() > 0


_WRAPPERS = _Generate, _PreparePositions, _ExpandInputs, _PrepareInputs, _GenerateBatch


def install(model: torch.nn.Module) -> None:
    for wrapper in _WRAPPERS:
        if hasattr(model, wrapper.method):
            wrapper.install(model)


def uninstall(model: torch.nn.Module) -> None:
    for wrapper in _WRAPPERS:
        wrapper.uninstall(model)

"""What `generate` needs around it, to serve a cache that outlives the call. Calls with other caches pass through."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from transformers import Cache, GenerationMixin
from transformers.utils.generic import ModelOutput

from longfold.transformers import _adapters, _inputs, _pictures, _prompts
from longfold.transformers._active import cache_parameter
from longfold.transformers._batch import Batch
from longfold.transformers._cache import CompressedCache, Generation, cache_among
from longfold.transformers._contents import Contents
from longfold.transformers._identity import Look
from longfold.transformers._marks import UNKNOWN, embedding_marks
from longfold.transformers._rope import changes_at, switches_at
from longfold.transformers._wrappers import MethodWrapper

_PROMPT_NAMES = ("inputs", "input_ids")


class _ModelWrapper(MethodWrapper):
    def __init__(self, model: Any, decoder: Any) -> None:
        super().__init__(model)
        self.model, self.decoder, self.vision = model, decoder, _pictures.vision_of(model, decoder)


class _Generate(_ModelWrapper):
    """`generate` skips as many tokens of a prompt as its cache holds, and the decoder sees only the rest."""

    method = "generate"
    default: CompressedCache | None = None  # For the calls that are given none.
    circumstances: object = None  # Of the latest call that used it.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = _positional_names(type(self.model).generate)
        first = int(names[0] in _PROMPT_NAMES)
        prompt, options = args[:first], kwargs | dict(zip(names[first:], args[first:], strict=False))
        given = cache_among(options)
        if given is not None:
            return given._in_turn(lambda: self._generate_with(given, prompt, options))
        if (default := self.default) is None or not self._takes_default(options):
            return self.__wrapped__(*args, **kwargs)
        # A call in another thread, or within a call, neither waits for the cache nor disturbs it.
        cache = default if default._generation is None else _empty_twin(default)
        return cache._in_turn(lambda: self._generate_by_default(cache, prompt, options))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model does not take the cached text along."""
        return vars(self) | {
            "default": None if self.default is None else _empty_twin(self.default),
            "circumstances": None,
        }

    def _takes_default(self, options: dict[str, Any]) -> bool:
        """Not if the call asks for another cache or none, or for what only Transformers' attention can do."""
        is_asked = self._asked(options, "use_cache") is False or self._asked(options, "cache_implementation")
        has_cache = any(isinstance(value, Cache) for value in options.values())
        is_special = self._setting(options, "output_attentions") or self._setting(options, "is_assistant")
        has_dropout = any(x for name, x in vars(self.decoder.config).items() if "att" in name and "drop" in name)
        is_training = self.decoder.training and (has_dropout or getattr(self.decoder, "gradient_checkpointing", False))
        has_own_way = options.get("custom_generate") is not None or _adapters.has_its_own_cache(self.model)
        return not (is_asked or has_cache or is_special or is_training or has_own_way)

    def _asked(self, options: dict[str, Any], name: str) -> Any:
        """What the call sets, if anything. `pipeline` passes a `generation_config` with the checkpoint's settings."""
        configured = getattr(options.get("generation_config"), name, None)
        return options.get(name, None if configured == getattr(self.model.generation_config, name) else configured)

    def _generate_with(self, cache: CompressedCache, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        _adapters.refuse_prefix_tuning(self.model)
        return cache._generate(*self._prepare(cache, cache._require_maker(self.decoder, Look.SCAN), args, options))

    def _generate_by_default(self, cache: CompressedCache, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        contents, circumstances = cache._batch.contents, _circumstances(self.decoder)
        maker = cache._agreed_digest(self.decoder, Look.SCAN)
        is_stale = contents.adapters or contents.maker not in (None, maker)
        if (
            is_stale
            or self.circumstances not in (None, circumstances)
            or self._setting(options, "output_hidden_states")
        ):
            cache.reset()  # The caller does not know of it, and cannot be asked to.
        if cache is self.default:
            self.circumstances = circumstances
        options = {name: value for name, value in options.items() if name not in ("cache", "past_key_values")}
        options = self._with_settings(options, cache_implementation=None) | {str(cache_parameter(self.model)): cache}
        result = cache._generate(*self._prepare(cache, maker, args, options, is_default=True))
        if isinstance(result, ModelOutput) and cache is self.default:  # The next call must not change what it holds.
            for name in [name for name, value in result.items() if value is cache]:
                result[name] = own = copy.deepcopy(cache)
                own._reused_tokens = cache.reused_tokens
                if cache._budget:  # Its pages have no room for both.
                    cache.reset()
        return result

    def _prepare(
        self,
        cache: CompressedCache,
        maker: str,
        args: tuple[Any, ...],
        options: dict[str, Any],
        is_default: bool = False,
    ) -> tuple[Generation, Callable[[], Any]]:
        generation, contents = Generation(self.decoder, maker), self._under_present_hooks(cache._batch)
        if options.get("use_cache") is None:  # A checkpoint may have kept False from its training.
            options = self._with_settings(options, use_cache=True)
        token_ids = next((x for x in (*args[:1], *map(options.get, _PROMPT_NAMES)) if x is not None), None)
        embeddings, mask = options.get("inputs_embeds"), options.get("attention_mask")
        prompt = None
        if isinstance(embeddings, torch.Tensor) and embeddings.ndim == 3:
            prompt, token_ids = embedding_marks(embeddings).cpu(), None
        elif _is_matrix(token_ids):
            prompt = token_ids = token_ids.cpu().long()
        if prompt is None or _adapters.depend_on_whole_prompt(self.model) or self._setting(options, "token_healing"):
            contents = contents.truncated(0)

        if prompt is not None and (mask is None or _is_matrix(mask)):
            generation.prompts, generation.columns = len(prompt), (prompt if mask is None else mask).shape[1]
            skipped = generation.columns - prompt.shape[1]  # Under a longer mask, the prompt is all new.
            if is_default and skipped:
                contents = contents.truncated(0)
            if token_ids is not None and self.vision and self.vision.has_pictures(options):
                held = 0 if skipped or is_default else contents.length
                prompt, options = self.vision.with_marks(prompt, options, held)
                generation.marked_prompt = F.pad(prompt, (skipped, 0), value=UNKNOWN)
            if mask is None or mask.shape == prompt.shape:
                contents, options = self._fit(contents, prompt, token_ids, options, is_default)
            # The last token is never stored, but a draft from prompt lookup may reach past it.
            new_tokens = max(self._setting(options, "max_new_tokens") - 1, 0)
            cache._require_room(generation.columns + new_tokens + self._setting(options, "prompt_lookup_num_tokens"))
        generation.fitted = contents.with_checkpoint(contents)
        return generation, functools.partial(self.__wrapped__, *args, **options)

    def _under_present_hooks(self, batch: Batch) -> Contents:
        """If one rank must read the prompt again for its hooks, all do."""
        contents = batch.contents
        hooks = contents.hooks.continued(self.decoder, looks_closely=True) if contents.length else contents.hooks
        try:
            batch.require_ranks_agree(lambda: hooks.digest is None, "has other hooks")
        except ValueError:
            hooks = replace(hooks, digest=None)
        return replace(contents, hooks=hooks)

    def _fit(
        self,
        contents: Contents,
        prompt: torch.Tensor,
        token_ids: torch.Tensor | None,
        options: dict[str, Any],
        is_default: bool,
    ) -> tuple[Contents, dict[str, Any]]:
        """What the cache keeps of the prompt, and the options without the pictures that this holds."""
        copies = max(self._setting(options, name, 1) for name in ("num_beams", "num_return_sequences"))
        if (capacity := contents.recipe.capacity) and len(prompt) * copies > capacity.rows:
            contents = contents.truncated(0)  # The memory budget must be shared out anew.
        if not contents.length:
            return contents, options
        mask, vision = options.get("attention_mask"), self.vision
        positions: Any = options.get("position_ids")
        is_token = self._guessed_mask(prompt, options) if mask is None else mask.cpu() != 0
        has_plain_positions = _is_matrix(positions) and positions.shape in (prompt.shape, (1, prompt.shape[1]))
        reach = int(positions.max()) + 1 if has_plain_positions else int(is_token.sum(dim=1).max())
        # Some RoPEs turn every key differently once the text is long, and a dynamic one at each length beyond that.
        is_long = reach > changes_at(self.decoder)
        has_other_rope = is_long != contents.has_long_rope or (is_long and reach <= switches_at(self.decoder))
        has_others = _inputs.has_others(_inputs.other_names(self.model, vision), options)
        is_left_out, pictures = torch.zeros_like(is_token), []
        if vision and token_ids is not None:
            is_left_out = is_left_out if is_default or has_others else vision.placeholders(prompt)
            if (is_left_out & is_token).any() and contents.has_marks:
                _require_same_makers(contents, vision)
            pictures = [span for spans in vision.spans(token_ids, options).values() for span in spans]
        has_other_keys = has_others or has_other_rope or contents.hooks.digest is None
        if has_other_keys or (positions is not None and not has_plain_positions):
            prompt = torch.full_like(prompt, UNKNOWN)
        positions = positions.cpu().expand_as(prompt) if has_plain_positions else None
        kept = _prompts.fit(self.model, contents, _prompts.Prompt(prompt, is_token, positions, is_left_out, pictures))
        if vision and token_ids is not None and kept.length:
            options = vision.without_held(token_ids, options, kept.length)
        return kept, options

    def _guessed_mask(self, prompt: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        """As `generate` will guess it: the padding token is padding, unless it also ends a text."""
        pad, ends = (self._setting(options, name, None) for name in ("pad_token_id", "eos_token_id"))
        if pad is None or (ends is not None and torch.as_tensor(ends).eq(int(pad)).any()):
            return torch.ones_like(prompt, dtype=torch.bool)
        return prompt != int(pad)

    def _with_settings(self, options: dict[str, Any], **settings: Any) -> dict[str, Any]:
        """`generate` warns of settings beside a `generation_config`, and fills that one's None from the model's."""
        config = options.get("generation_config")
        changed = {name: x for name, x in settings.items() if self._setting(options, name, x) != x}
        if config is None or not changed or None in changed.values():
            return options | changed
        (config := copy.deepcopy(config)).update(**changed)
        return options | {"generation_config": config}

    def _setting(self, options: dict[str, Any], name: str, default: Any = 0) -> Any:
        configs = options.get("generation_config"), self.model.generation_config
        values = [options[name]] if name in options else [getattr(config, name, None) for config in configs]
        return next((value for value in values if value is not None), default)


class _PreparePositions(_ModelWrapper):
    """Each row goes on from its own last position. A multimodal model would take that from its latest call."""

    method = "_prepare_position_ids_for_generation"

    def __call__(self, inputs_tensor: torch.Tensor, model_kwargs: dict[str, Any]) -> Any:
        cache, mask = cache_among(model_kwargs), model_kwargs.get("attention_mask")
        if cache is None or not _is_matrix(mask):
            return self.__wrapped__(inputs_tensor, model_kwargs)
        held, starts = cache._batch.length, cache._batch.contents.next_positions(len(mask))
        visible = mask.bool()
        shifts = torch.tensor(starts, device=mask.device) - visible[:, :held].sum(dim=1)
        text = (visible.cumsum(dim=1) - 1 + shifts[:, None]).clamp(min=0)  # Padding repeats the position before it.

        token_ids, width = model_kwargs.get("input_ids"), mask.shape[1] - held
        token_ids = token_ids if _is_matrix(token_ids) else inputs_tensor
        if self.vision is None or not _is_matrix(token_ids) or width <= 0:
            return text
        spatial = self.vision.positions(token_ids[:, -width:], model_kwargs, starts)
        if spatial is None:
            return text
        last = (visible[:, held:] * torch.arange(width, device=mask.device)).cummax(dim=1).values
        spatial = spatial.to(text).gather(2, last.expand_as(spatial))
        return torch.cat([text[None], F.pad(spatial, (held, 0))])


class _ExpandInputs(_ModelWrapper):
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


class _PrepareInputs(_ModelWrapper):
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


class _GenerateBatch(_ModelWrapper):
    method = "generate_batch"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if cache_among(kwargs) is not None:
            raise ValueError(
                'continuous batching (generate_batch, or cache_implementation="paged") has a cache of its own, and '
                "would ignore Longfold's; call generate with a padded batch"
            )
        return self.__wrapped__(*args, **kwargs)


@functools.cache
def _positional_names(generate: Callable[..., Any]) -> tuple[str, ...]:
    """A model may have a `generate` of its own. What that does not name is taken to go on to Transformers'."""
    own, usual = (
        [x.name for x in inspect.signature(each).parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD][1:]
        for each in (generate, GenerationMixin.generate)
    )
    return (*own, *usual[len(own) :])


def _require_same_makers(contents: Contents, vision: _pictures.Vision) -> None:
    """Of a prompt that leaves out cached pictures. One that is given has its maker in its mark."""
    if contents.hooks.digest is None or contents.picture_maker not in (None, vision.maker(Look.SCAN)):
        raise ValueError(
            "the vision model or the hooks have changed, so the cached pictures must be read again, but some are "
            "missing; give the pixel values of them all"
        )


def _circumstances(decoder: Any) -> object:
    """What keys depend on besides the weights, the hooks and the prompt. With dropout, no two calls have the same."""
    if any(module.training for module in decoder.modules()):
        return object()
    device = "cuda" if decoder.device.type == "cuda" else "cpu"
    return decoder.dtype, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)


def _is_matrix(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and value.numel() > 0


_WRAPPERS = _Generate, _PreparePositions, _ExpandInputs, _PrepareInputs, _GenerateBatch


def _empty_twin(cache: CompressedCache) -> CompressedCache:
    recipe = cache._batch.recipe
    return CompressedCache(Batch(Contents(recipe, recipe.make_pages())), None, cache._budget)


def install(model: torch.nn.Module, decoder: torch.nn.Module) -> None:
    for wrapper in _WRAPPERS:
        if hasattr(model, wrapper.method):
            wrapper.install(model, decoder)


def set_default(model: torch.nn.Module, cache: CompressedCache) -> None:
    wrapper = inspect.unwrap(vars(model)["generate"], stop=lambda each: isinstance(each, _Generate))
    wrapper.default, wrapper.circumstances = cache, None


def uninstall(model: torch.nn.Module) -> None:
    for wrapper in _WRAPPERS:
        wrapper.uninstall(model)

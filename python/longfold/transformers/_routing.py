"""The two changes that `enable` makes to a model, so that calls with our cache, and only those, attend through it.

The decoder's `forward` is wrapped, to recognise the cache and take the padding mask. Each attention module gets a view
of the configuration that names our attention function during such a call. The configuration itself, which other
models may share and `save_pretrained` writes, is never touched.
"""

import functools
import inspect
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from longfold.transformers._attention import IMPLEMENTATION, active_batch
from longfold.transformers._batch import Batch, left_padding
from longfold.transformers._cache import CompressedCache, cache_among
from longfold.transformers._geometry import Geometry
from longfold.transformers._wrappers import MethodWrapper

# Transformers passes a 4-D mask through as already built, so this one keeps it from building a square one of its own.
_NO_MASK = torch.empty(0, 0, 0, 0, dtype=torch.bool)


class _ConfigView:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.viewed = config

    @property
    def _attn_implementation(self) -> str | None:
        return self.viewed._attn_implementation if active_batch.get() is None else IMPLEMENTATION

    def __getattr__(self, name: str) -> Any:
        if name == "viewed" or name.startswith("__"):  # copy and pickle ask for these before `viewed` is set.
            raise AttributeError(name)
        return getattr(self.viewed, name)


class _RoutedForward(MethodWrapper):
    method = "forward"

    def __init__(self, decoder: Any, geometry: Geometry) -> None:
        super().__init__(decoder)
        self.decoder = decoder
        self.geometry = geometry
        self.parameter_names = list(inspect.signature(decoder.forward).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.parameter_names, args, strict=False), **kwargs)
        cache = cache_among(arguments)
        if cache is None:
            return self.__wrapped__(*args, **kwargs)

        self._refuse_what_cannot_be_served(cache, arguments)
        inputs = arguments.get("input_ids")
        if inputs is None:
            inputs = arguments.get("inputs_embeds")
        if inputs is None or inputs.ndim < 2 or inputs.numel() == 0:
            raise ValueError(
                "the model needs input_ids or inputs_embeds of [batch, tokens], with at least one token; "
                "for a prompt that does not continue the cached one, call cache.reset() first"
            )

        batch, mask, positions = cache._batch, arguments.get("attention_mask"), arguments.get("position_ids")
        _require_continuation(batch, positions)
        cache._require_room(batch.length + inputs.shape[1])
        if cache._budget and not batch.length:
            self._plan(cache, inputs, arguments)
        with batch.extending(inputs.shape[0], inputs.shape[1], mask, arguments.get("input_ids")):
            outer = active_batch.set(batch)
            try:
                decoder = functools.partial(self.__wrapped__, attention_mask=self._built_masks(batch, mask))
                outputs = cache._forward(
                    decoder, {name: x for name, x in arguments.items() if name != "attention_mask"}
                )
            finally:
                active_batch.reset(outer)
        if positions is not None and positions.ndim == 3:
            batch.next_rotary_position = int(positions[..., -1].min()) + 1
        return outputs

    def _plan(self, cache: CompressedCache, inputs: torch.Tensor, arguments: dict[str, Any]) -> None:
        padding = left_padding(arguments.get("attention_mask"), *inputs.shape[:2])
        longest = inputs[padding.index(min(padding)), min(*padding, inputs.shape[1] - 1) :]
        inputs_name, cache_name = (next(name for name, x in arguments.items() if x is each) for each in (inputs, cache))
        cache._plan(
            len(inputs), longest, lambda trial, x: self(**{inputs_name: x, cache_name: trial}, use_cache=True)[0]
        )

    def _built_masks(self, batch: Batch, mask: torch.Tensor | None) -> torch.Tensor | dict[str, torch.Tensor | None]:
        """Attention needs none. Linear layers zero the padding among the new tokens, which keeps their states zero."""
        if self.decoder.config.model_type == "gemma3":
            return {"full_attention": None, "sliding_attention": None}
        if not self.geometry.linear_layers:
            return _NO_MASK
        new_columns = mask[:, batch.length :] if mask is not None and max(batch.padding) > batch.length else None
        return {"full_attention": None, "linear_attention": new_columns}

    def _refuse_what_cannot_be_served(self, cache: CompressedCache, arguments: dict[str, Any]) -> None:
        def setting(name: str, default: bool) -> bool:
            value = arguments.get(name)
            return bool(getattr(self.decoder.config, name, default) if value is None else value)

        if (geometry := cache._batch.recipe.geometry) != self.geometry:
            raise ValueError(f"the cache was made for a model with {geometry}, not {self.geometry}")
        if self.decoder.config.model_type == "gemma3" and _has_images(arguments):
            raise ValueError("Longfold's cache does not serve Gemma 3's images, whose tokens attend in both directions")
        if self.decoder.training and torch.is_grad_enabled():
            raise ValueError("Longfold's cache does not serve training; call model.eval(), or train without the cache")
        if setting("output_attentions", False):
            raise ValueError("Longfold does not serve output_attentions: it never forms the attention weights")
        if not setting("is_causal", True):
            raise ValueError("Longfold's cache does not serve is_causal=False")
        if arguments.get("use_cache") is False:
            raise ValueError("a cache was given with use_cache=False; pass use_cache=True")


def _has_images(arguments: dict[str, Any]) -> bool:
    kinds, encoded = arguments.get("token_type_ids"), arguments.get("mm_encoder_outputs") or {}
    is_given = arguments.get("pixel_values") is not None or any(x is not None for x in encoded.values())
    return is_given or (kinds is not None and bool(kinds.any()))


def _require_continuation(batch: Batch, positions: torch.Tensor | None) -> None:
    """Given a prompt shorter than its cache, `generate` would read it on top of the old one without a word."""
    if positions is None or not batch.rows or positions.numel() == 0:
        return
    held, first = batch.length - max(batch.padding), int(positions[..., 0].max())
    if first < (batch.next_rotary_position if positions.ndim == 3 else held):
        raise ValueError(
            f"the input starts at position {first}, but the cache already holds {held} tokens; "
            "for a prompt that does not continue the cached one, call cache.reset() first"
        )


def text_decoder(model: PreTrainedModel) -> Any:
    """Of a multimodal model, the part that reads text."""
    return getattr(model.base_model, "language_model", model.base_model)


def _mask_builder(model: PreTrainedModel) -> torch.nn.Module:
    """The multimodal Gemma 3 builds the masks for its decoder."""
    return model.base_model if model.config.model_type == "gemma3" else text_decoder(model)


def install(model: PreTrainedModel, geometry: Geometry) -> None:
    attention_modules = _attention_modules(text_decoder(model))
    layers = geometry.layers - len(geometry.linear_layers)
    if len(attention_modules) != layers:
        raise ValueError(
            f"enable: {type(model).__name__} has {len(attention_modules)} of Transformers' attention modules "
            f"for {layers} layers"
        )
    if isinstance(attention_modules[0].config, _ConfigView):
        return
    for module in attention_modules:
        module.config = _ConfigView(module.config)
    _RoutedForward.install(_mask_builder(model), geometry)


def uninstall(model: PreTrainedModel) -> None:
    views = [module for module in _attention_modules(text_decoder(model)) if isinstance(module.config, _ConfigView)]
    if not views:
        return
    if not _RoutedForward.is_outermost(_mask_builder(model)):
        raise ValueError("disable: something else has wrapped the model's forward since enable; undo that first")
    for module in views:
        module.config = module.config.viewed
    _RoutedForward.uninstall(_mask_builder(model))


def _attention_modules(decoder: torch.nn.Module) -> list[Any]:
    """Transformers' own attention modules. A replacement from elsewhere might not call our attention function."""
    return [
        module
        for module in decoder.modules()
        if type(module).__name__.endswith("Attention") and type(module).__module__.startswith("transformers.models.")
    ]

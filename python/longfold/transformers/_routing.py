"""The two changes that `enable` makes to a model, so that calls with our cache, and only those, attend through it.

The decoder's `forward` is wrapped, to recognise the cache and take the padding mask. Each attention module gets a view
of the configuration that names our attention function during such a call. The configuration itself, which other
models may share and `save_pretrained` writes, is never touched.
"""

import functools
import math
from typing import Any

import torch
from torch.utils._pytree import tree_map
from transformers import PreTrainedConfig, PreTrainedModel

from longfold.transformers import _outer, _pictures
from longfold.transformers._attention import IMPLEMENTATION, active_batch
from longfold.transformers._batch import Batch, require_continuation
from longfold.transformers._cache import CompressedCache
from longfold.transformers._columns import NewColumns
from longfold.transformers._geometry import Geometry
from longfold.transformers._identity import Look, row_adapters
from longfold.transformers._marks import UNKNOWN, embedding_marks
from longfold.transformers._rope import changes_at, switches_at

# Keywords with which Transformers' own attention keeps parts of a row apart, or lets them attend in both directions.
_OTHER_MASKS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "block_sequence_ids", "block_table")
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


class _RoutedForward(_outer.ForwardInTurn):
    def __init__(self, module: Any, geometry: Geometry) -> None:
        super().__init__(module)
        self.decoder = getattr(module, "language_model", module)
        self.geometry = geometry
        self.rope_changes_at, self.rope_switches_at = changes_at(self.decoder), switches_at(self.decoder)

    def _forward(self, cache: CompressedCache, arguments: dict[str, Any]) -> Any:
        self._refuse_what_cannot_be_served(cache, arguments)
        inputs = arguments.get("input_ids")
        if inputs is None:
            inputs = arguments.get("inputs_embeds")
        if inputs is None or inputs.ndim < 2 or inputs.numel() == 0:
            raise ValueError(
                "the model needs input_ids or inputs_embeds of [batch, tokens], with at least one token; "
                "for a prompt that does not continue the cached one, call cache.reset() first"
            )

        batch, mask, (rows, width) = cache._batch, arguments.pop("attention_mask", None), inputs.shape[:2]
        maker = cache._require_maker(self.decoder, Look.GLANCE if width == 1 and batch.length else Look.SAMPLE)
        if arguments.get("position_ids") is None and any(batch.contents.position_offsets):
            arguments["position_ids"] = batch.contents.default_positions(rows, width, inputs.device)
        new = NewColumns(batch.length, self._token_ids(inputs, arguments), mask, arguments.get("position_ids"))
        if new.has_packed_samples():
            raise ValueError(
                "position_ids start again within a row, but Longfold's cache does not serve packed samples"
            )
        cache._require_room(batch.length + width)
        reach = new.reach() if self.rope_changes_at < math.inf else 0
        has_long_rope = reach > self.rope_changes_at
        is_rope_stale = not has_long_rope if batch.contents.has_long_rope else reach > self.rope_switches_at
        if batch.length and is_rope_stale:
            return self._read_again(cache, new, arguments | {"attention_mask": mask})
        cache._begin_pass(self.decoder)
        if cache._budget and not batch.length:
            self._plan(cache, inputs, new.padding, arguments)

        decoder = functools.partial(self.__wrapped__, attention_mask=self._built_masks(new, mask))
        run_layers = functools.partial(
            _outer.call_with, active_batch, batch, lambda: cache._forward(decoder, arguments)
        )
        origin = {"maker": maker, "adapters": row_adapters(self.decoder, rows), "has_long_rope": has_long_rope}
        return batch.extend(new, run_layers, _outer.scored_columns(width), **origin)

    def _read_again(self, cache: CompressedCache, new: NewColumns, arguments: dict[str, Any]) -> Any:
        """The pass needs other frequencies than those of the cached keys, so it takes the cached tokens along."""
        before, token_ids = cache._batch.contents, arguments.get("input_ids")
        require_continuation(before, new)
        if token_ids is None or before.token_ids.min() < 0:
            raise ValueError(
                f"the model's RoPE changes at {self.rope_changes_at:,} tokens, so the cached ones must be read again, "
                "which takes input_ids without jumps in their positions; call cache.reset(), and give the whole text"
            )
        rows, width = token_ids.shape
        own = torch.arange(width) + before.length if new.positions is None else new.positions[0]
        positions = torch.cat([before.token_positions().clamp(min=0), own.expand(rows, width)], dim=1)
        fresh = CompressedCache(Batch(before.truncated(0)), self.decoder, cache._budget)
        whole = {name: fresh if value is cache else value for name, value in arguments.items()} | {
            "input_ids": torch.cat([before.token_ids.to(token_ids), token_ids], dim=1),
            "position_ids": positions.to(token_ids.device),
        }
        output = _outer.call_with(_outer.logits_to_keep, _outer.scored_columns(width), lambda: self(**whole))
        cache._begin_pass(self.decoder)
        cache._batch.contents = fresh._batch.contents

        def as_asked(x: Any) -> Any:
            return x[:, -width:] if isinstance(x, torch.Tensor) and x.ndim == 3 else cache if x is fresh else x

        return tree_map(as_asked, output)

    def _token_ids(self, inputs: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
        """[rows, columns], with marks for what has no id."""
        if has_token_types(self.decoder, arguments):
            return torch.full(inputs.shape[:2], UNKNOWN)
        if not inputs.is_floating_point():
            return inputs
        embedded_ids = _outer.embedded_ids.get()
        return embedding_marks(inputs) if embedded_ids is None else embedded_ids

    def _plan(
        self, cache: CompressedCache, inputs: torch.Tensor, padding: list[int], arguments: dict[str, Any]
    ) -> None:
        longest = inputs[padding.index(min(padding)), min(*padding, inputs.shape[1] - 1) :]
        inputs_name, cache_name = (next(name for name, x in arguments.items() if x is each) for each in (inputs, cache))

        def read(trial: Any, x: torch.Tensor) -> Any:
            return _outer.call_alone(lambda: self(**{inputs_name: x, cache_name: trial}, use_cache=True)[0])

        cache._plan(len(inputs), longest, read)

    def _built_masks(self, new: NewColumns, mask: torch.Tensor | None) -> torch.Tensor | dict[str, torch.Tensor | None]:
        """Attention needs none. Linear layers zero the padding among the new tokens, which keeps their states zero."""
        if self.module.config.model_type == "gemma3":
            return {"full_attention": None, "sliding_attention": None}
        if not self.geometry.linear_layers:
            return _NO_MASK
        new_columns = mask[:, -new.width :] if mask is not None and min(new.counts) < new.width else None
        return {"full_attention": None, "linear_attention": new_columns}

    def _refuse_what_cannot_be_served(self, cache: CompressedCache, arguments: dict[str, Any]) -> None:
        def setting(name: str, default: bool) -> bool:
            value = arguments.get(name)
            return bool(getattr(self.module.config, name, default) if value is None else value)

        if (geometry := cache._batch.recipe.geometry) != self.geometry:
            raise ValueError(f"the cache was made for a model with {geometry}, not {self.geometry}")
        for name, value in arguments.items():
            if value is cache and name not in (*self.parameter_names, "past_key_values"):
                raise ValueError(f"the model would ignore a cache given as {name}; pass it as past_key_values")
            if value is not None and name in _OTHER_MASKS:
                raise ValueError(f"Longfold's cache does not serve packed sequences or blocks of tokens ({name})")
        if self.module.config.model_type == "gemma3" and _has_images(arguments):
            raise ValueError("Longfold's cache does not serve Gemma 3's images, whose tokens attend in both directions")
        # In training mode, gradient checkpointing keeps the cache from the layers.
        if self.decoder.training and (torch.is_grad_enabled() or self.decoder.gradient_checkpointing):
            raise ValueError("Longfold's cache does not serve training; call model.eval(), or train without the cache")
        if setting("output_attentions", False):
            raise ValueError("Longfold does not serve output_attentions: it never forms the attention weights")
        if not setting("is_causal", True):
            raise ValueError("Longfold's cache does not serve is_causal=False")
        if arguments.get("use_cache") is False:
            raise ValueError("a cache was given with use_cache=False; pass use_cache=True")


def _has_images(arguments: dict[str, Any]) -> bool:
    kinds = arguments.get("token_type_ids")
    return _pictures.are_given(arguments) or (kinds is not None and bool(kinds.any()))


def has_token_types(decoder: Any, arguments: dict[str, Any]) -> bool:
    """GPT-2 adds an embedding of each token's type, so that its id no longer tells what it is."""
    return arguments.get("token_type_ids") is not None and decoder.config.model_type == "gpt2"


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

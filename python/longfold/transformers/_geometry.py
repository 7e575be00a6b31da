"""Which models can be served, and the shape of the cache that each needs."""

import math
from dataclasses import dataclass

from transformers import PreTrainedConfig

# A model belongs here once the tests compare it with Transformers' own attention. Others may use the tensors that
# `Cache.update` returns, or add terms to the scores, and would give wrong results without any sign.
_HYBRID_TYPES = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_WITH_ONE_WINDOW = ("mistral", "phi3")
_WITH_WINDOWS_BY_LAYER = ("qwen2", "qwen3", "gemma2", "gemma3", "gemma3_text", "gpt_oss")
SUPPORTED_MODEL_TYPES = ("llama", "gpt2", *_WITH_ONE_WINDOW, *_WITH_WINDOWS_BY_LAYER, *_HYBRID_TYPES)

_MAX_LINEAR_HEAD_DIM = 256


@dataclass(frozen=True)
class Geometry:
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # One for each layer; None where it sees every token.
    linear_layers: tuple[int, ...] = ()  # They hold states in place of keys and values.
    linear_shape: tuple[int, ...] = ()  # Their key heads, value heads, key size, value size and convolution's width.

    @property
    def layers(self) -> int:
        return len(self.windows)

    def state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one row's convolution state and recurrent state, in a linear layer."""
        key_heads, value_heads, key_dim, value_dim, width = self.linear_shape
        return (2 * key_heads * key_dim + value_heads * value_dim, width), (value_heads, key_dim, value_dim)

    def state_bytes(self) -> int:
        """The most that the states of one row take."""
        return sum(4 * math.prod(shape) for _ in self.linear_layers for shape in self.state_shapes())

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Geometry":
        """Read a model's configuration, and raise ValueError if Longfold cannot serve it."""
        if config.model_type not in SUPPORTED_MODEL_TYPES:
            raise ValueError(
                f"Longfold does not serve models of type {config.model_type!r}; "
                f"it serves {', '.join(SUPPORTED_MODEL_TYPES)}"
            )
        if getattr(config, "add_cross_attention", False):
            raise ValueError("Longfold does not serve cross-attention (add_cross_attention=True)")

        config = config.get_text_config()
        if getattr(config, "use_bidirectional_attention", False):
            raise ValueError("Longfold's cache does not serve use_bidirectional_attention=True")
        heads, layers = config.num_attention_heads, config.num_hidden_layers
        layer_types = (getattr(config, "layer_types", None) or ["full_attention"] * layers)[:layers]
        linear_layers = tuple(index for index, kind in enumerate(layer_types) if kind == "linear_attention")
        if len(linear_layers) == layers:
            raise ValueError("Longfold does not serve a model that has linear_attention layers only")
        return cls(
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            windows=tuple(_window(config, layer_type) for layer_type in layer_types),
            linear_layers=linear_layers,
            linear_shape=_linear_shape(config) if linear_layers else (),
        )


def _window(config: PreTrainedConfig, layer_type: str) -> int | None:
    window: int | None = getattr(config, "sliding_window", None)
    if config.model_type in _WITH_ONE_WINDOW:
        return window
    if layer_type == "full_attention" or (layer_type == "linear_attention" and config.model_type in _HYBRID_TYPES):
        return None
    if layer_type == "sliding_attention" and config.model_type in _WITH_WINDOWS_BY_LAYER:
        return window
    raise ValueError(f"Longfold does not serve {layer_type!r} layers in a {config.model_type} model")


def _linear_shape(config: PreTrainedConfig) -> tuple[int, ...]:
    sizes = config.linear_key_head_dim, config.linear_value_head_dim
    if max(sizes) > _MAX_LINEAR_HEAD_DIM:
        raise ValueError(f"Longfold serves linear-attention heads of up to {_MAX_LINEAR_HEAD_DIM}, not {max(sizes)}")
    return config.linear_num_key_heads, config.linear_num_value_heads, *sizes, config.linear_conv_kernel_dim

"""Which models can be served, and the shape of the cache that each needs."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

# A model belongs here once the tests compare it with Transformers' own attention. Others may use the tensors that
# `Cache.update` returns, or add terms to the scores, and would give wrong results without any sign.
SUPPORTED_MODEL_TYPES = ("llama", "qwen2", "qwen3", "gpt2")


@dataclass(frozen=True)
class Geometry:
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # One for each layer; None where it sees every token.

    @property
    def layers(self) -> int:
        return len(self.windows)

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

        heads = config.num_attention_heads
        layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        return cls(
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            windows=tuple(_window(config, layer_type) for layer_type in layer_types[: config.num_hidden_layers]),
        )


def _window(config: PreTrainedConfig, layer_type: str) -> int | None:
    if layer_type == "full_attention":
        return None
    if layer_type == "sliding_attention" and config.model_type in ("qwen2", "qwen3"):
        window: int | None = config.sliding_window
        return window
    raise ValueError(f"Longfold does not serve {layer_type!r} layers in a {config.model_type} model")

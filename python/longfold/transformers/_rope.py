"""The RoPE that a model applies to its keys."""

import math
from typing import Any

import longfold as lf

_FIXED_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_CHANGING_TYPES = ("dynamic", "longrope")


def changes_with_length(decoder: Any) -> bool:
    kind = decoder.rotary_emb.rope_type if hasattr(decoder, "rotary_emb") else {}
    return any(each in _CHANGING_TYPES for each in (kind.values() if isinstance(kind, dict) else [kind]))


def changes_at(decoder: Any) -> float:
    """The length beyond which the RoPE has other frequencies."""
    if not changes_with_length(decoder):
        return math.inf
    config = decoder.config
    return float(config.rope_parameters.get("original_max_position_embeddings") or config.max_position_embeddings)


def layer_rope(decoder: Any, layer: int) -> lf.Rope | None:
    """Reads the frequencies in use, not the configuration: `model.to(torch.bfloat16)` rounds them."""
    if decoder.config.model_type == "gpt2":
        return None
    rotary, prefix = decoder.rotary_emb, ""
    kind = rotary.rope_type
    if isinstance(kind, dict):
        layer_type = decoder.config.layer_types[layer]
        kind, prefix = kind[layer_type], f"{layer_type}_"
    if kind not in _FIXED_TYPES:
        why = "changes with the length of the sequence" if kind in _CHANGING_TYPES else "is unknown to Longfold"
        raise ValueError(
            f"enable: the model's RoPE of type {kind!r} {why}, so a basis format cannot undo it; "
            "use a format without a basis for the keys"
        )
    return lf.Rope(
        frequencies=getattr(rotary, f"{prefix}inv_freq"), attention_factor=getattr(rotary, f"{prefix}attention_scaling")
    )

"""The RoPE that a model applies to its keys."""

import math
from typing import Any

import torch

import longfold as lf

_FIXED_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_CHANGING_TYPES = ("dynamic", "longrope")


def changes_with_length(decoder: Any) -> bool:
    return changes_at(decoder) < math.inf


def changes_at(decoder: Any) -> float:
    """The length beyond which the RoPE has other frequencies."""
    return min(
        switches_at(decoder), decoder.config.max_position_embeddings if _of_type(decoder, "dynamic") else math.inf
    )


def switches_at(decoder: Any) -> float:
    """The length at which longrope takes its second set of frequencies. A dynamic RoPE changes little by little."""
    return min((each["original_max_position_embeddings"] for each in _of_type(decoder, "longrope")), default=math.inf)


def _of_type(decoder: Any, rope_type: str) -> list[dict[str, Any]]:
    """The parameters of such RoPEs. A model has one set, or one for each type of layer."""
    rope = getattr(decoder.config, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == rope_type]


def edited_frequencies(module: Any) -> dict[str, list[float]]:
    """Those of a fixed RoPE that are no longer what Transformers made of the configuration, and keeps a copy of."""
    rotary = getattr(module, "rotary_emb", None)
    if rotary is None or changes_with_length(module):
        return {}
    edited = {}
    for name, original in rotary.named_buffers():
        if name.endswith("original_inv_freq") and not original.is_meta:
            used = getattr(rotary, name := name.replace("original_", ""))
            if not torch.equal(used, original.to(used)):
                edited[name] = used.tolist()
    return edited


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

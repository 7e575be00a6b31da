"""A model as saved files describe it. That must never change, nor follow Transformers' own habits."""

import hashlib
import json
from typing import Any

import torch

from longfold.transformers._rope import edited_frequencies

_SAMPLES_A_WEIGHT = 64
_SETTINGS = (
    *("query_pre_attn_scalar", "attn_logit_softcapping", "rms_norm_eps", "layer_norm_epsilon"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "num_experts_per_tok"),
)
_ROPE_SETTINGS = (
    *("rope_type", "rope_theta", "factor", "partial_rotary_factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"),
    *("attention_factor", "short_factor", "long_factor"),
)
_MLP_SETTINGS = ("swiglu_limit", "norm_topk_prob")
_NAMES_OF_ACTIVATION = ("hidden_activation", "activation_function", "hidden_act")  # The first that a model has counts.


def settings(module: Any) -> dict[str, Any]:
    """Those that change keys or values but no shape."""
    found = {name: getattr(module.config, name, None) for name in _MLP_SETTINGS}
    found["activation"] = next(
        filter(None, (getattr(module.config, name, None) for name in _NAMES_OF_ACTIVATION)), None
    )
    stated = {name: _as_floats(value) for name, value in found.items() if isinstance(value, str | int | float)}
    return _first_settings(module) | stated | edited_frequencies(module)


def _first_settings(module: Any) -> dict[str, Any]:
    """Those that the first release's files know."""
    rope = getattr(module.config, "rope_parameters", None) or {}
    by_layer_type = {kind: each for kind, each in rope.items() if isinstance(each, dict)} or {"": rope}
    found = {name: getattr(module.config, name, None) for name in _SETTINGS}
    found |= {f"{kind}.{name}": each.get(name) for kind, each in by_layer_type.items() for name in _ROPE_SETTINGS}
    return {name: _as_floats(value) for name, value in found.items() if not _is_unstated(name, value)}


def fingerprint(decoder: Any) -> str:
    """What the first release's files know of their model: the settings, and a sample from every weight in any order."""
    digests = sorted(_digest(weight) for weight in decoder.parameters() if not weight.is_meta and weight.numel())
    described = json.dumps(_first_settings(decoder), sort_keys=True).encode()
    return hashlib.sha256(described + b"".join(digests)).hexdigest()


def _is_unstated(name: str, value: Any) -> bool:
    """Releases of Transformers differ in whether they fill in a whole rotation."""
    return value is None or (name.endswith("partial_rotary_factor") and value == 1)


def _as_floats(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [float(each) for each in value]
    return value if isinstance(value, str) else float(value)


def _digest(weight: torch.Tensor) -> bytes:
    flat = weight.detach().flatten()
    sample = flat[:: flat.numel() // _SAMPLES_A_WEIGHT | 1]  # An odd step, so that it visits many columns.
    # Most checkpoints are in bfloat16, and are then the same model in float32.
    return hashlib.sha256(sample.to("cpu", torch.bfloat16).float().numpy().tobytes()).digest()

"""A model's settings as saved files describe them. That must never change, nor follow Transformers' own habits."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import torch
from transformers import PreTrainedConfig

from longfold.transformers._rope import changes_with_length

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
# Settings with these in their names change no key or value.
_IDLE_WORDS = (
    "token_id",
    "token_index",
    "drop",
    "initializer",
    "use_cache",
    "tie_",
    "loss",
    "output_",
    "_tp",
    "kernels",
)


def main_settings(module: Any) -> dict[str, Any]:
    """Those that the first part of a model's digest covers."""
    if not isinstance(config := getattr(module, "config", None), PreTrainedConfig):
        return {}
    found = {name: vars(config).get(name) for name in _MLP_SETTINGS}
    found["activation"] = next(filter(None, map(vars(config).get, _NAMES_OF_ACTIVATION)), None)
    return _first_settings(module) | {name: _as_floats(value) for name, value in found.items() if _is_plain(value)}


def settings(module: Any) -> dict[str, Any]:
    """All that may change keys or values. One at its default is left out, since a later release may have added it."""
    if not isinstance(config := getattr(module, "config", None), PreTrainedConfig):
        return {}
    config_type: Any = type(config)
    values, defaults = vars(config), _defaults(config_type)
    found = {name: values.get(name, default) for name, default in defaults.items()}
    stated = {name: _as_floats(x) for name, x in found.items() if _is_plain(x) and x != defaults[name]}
    for kind, rope in _ropes(config).items():
        stated |= {
            f"{kind}.{name}": _as_floats(x)
            for name, x in rope.items()
            if _is_plain(x) and name != "type" and not _is_unstated(name, x)
        }
    if by_layer := getattr(values.get("_heterogeneity_spec"), "per_layer_overrides", None):
        stated |= {
            f"{layer}.{name}": _as_floats(x)
            for layer, own in by_layer.items()
            for name, x in own.items()
            if _is_plain(x)
        }
    if not changes_with_length(module):
        stated.pop("max_position_embeddings", None)  # Users raise it for longer texts.
    return main_settings(module) | stated | {"model_type": config.model_type}


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    own = (field for field in dataclasses.fields(kind) if field.name not in common)
    return {field.name: field.default for field in own if not any(word in field.name for word in _IDLE_WORDS)}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | float)


def _first_settings(module: Any) -> dict[str, Any]:
    """Those that the first release's files know."""
    by_layer_type = _ropes(module.config)
    found = {name: vars(module.config).get(name) for name in _SETTINGS}
    found |= {f"{kind}.{name}": each.get(name) for kind, each in by_layer_type.items() for name in _ROPE_SETTINGS}
    return {name: _as_floats(value) for name, value in found.items() if not _is_unstated(name, value)}


def fingerprint(decoder: Any) -> str:
    """What the first release's files know of their model: the settings, and a sample from every weight in any order."""
    digests = sorted(_digest(weight) for weight in decoder.parameters() if not weight.is_meta and weight.numel())
    described = json.dumps(_first_settings(decoder), sort_keys=True).encode()
    return hashlib.sha256(described + b"".join(digests)).hexdigest()


def _ropes(config: Any) -> dict[str, dict[str, Any]]:
    """Their parameters, by the type of layer if those differ."""
    rope = vars(config).get("rope_parameters") or {}
    return {kind: each for kind, each in rope.items() if isinstance(each, dict)} or {"": rope}


def _is_unstated(name: str, value: Any) -> bool:
    """Releases of Transformers differ in whether they fill in a whole rotation."""
    return value is None or (name.endswith("partial_rotary_factor") and value == 1)


def _as_floats(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_floats(each) for each in value]
    return value if isinstance(value, str) else float(value)


def _digest(weight: torch.Tensor) -> bytes:
    flat = weight.detach().flatten()
    sample = flat[:: flat.numel() // _SAMPLES_A_WEIGHT | 1]  # An odd step, so that it visits many columns.
    # Most checkpoints are in bfloat16, and are then the same model in float32.
    return hashlib.sha256(sample.to("cpu", torch.bfloat16).float().numpy().tobytes()).digest()

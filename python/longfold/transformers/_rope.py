"""The RoPE that a model applies to its keys."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import longfold as lf

_FIXED_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_CHANGING_TYPES = ("dynamic", "longrope")
_FREQUENCIES = "inv_freq"


@dataclass(frozen=True)
class Turn:
    """One of a model's RoPEs, and how a layer applies it."""

    module: str  # Its name within the decoder.
    prefix: str  # Of its attributes, if the module has one RoPE for each type of layer.
    is_interleaved: bool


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
    rope = vars(decoder.config).get("rope_parameters") or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == rope_type]


def rotaries(module: Any) -> list[tuple[str, Any, str]]:
    """Each RoPE within a module: the name of its own module, that module, and the prefix of its attributes."""
    return [
        (name, each, buffer.removesuffix(_FREQUENCIES))
        for name, each in module.named_modules()
        for buffer, frequencies in each._buffers.items()
        if buffer.endswith(_FREQUENCIES) and "original_" not in buffer and frequencies is not None
        if not frequencies.is_meta
    ]


def numbers_in_use(rotary: Any, prefix: str) -> tuple[Any, ...]:
    """All that says how it will turn keys. A decoding step waits for this, and on a GPU for each buffer's copy."""
    original = _original(rotary, prefix) if _type_of(rotary, prefix) in _CHANGING_TYPES else None
    return vars(rotary).get(f"{prefix}attention_scaling"), rotary._buffers[prefix + _FREQUENCIES].tolist(), original


def _original(rotary: Any, prefix: str) -> Any:
    """The frequencies that it was made with, to which one that changes with the length goes back."""
    buffer = rotary._buffers.get(f"{prefix}original_{_FREQUENCIES}")
    return None if buffer is None else buffer.tolist()


def lasting_numbers(rotary: Any, prefix: str) -> list[Any]:
    """What of them belongs to the model, whatever its type and whatever lengths it has seen."""
    (scaling, used, _), original = numbers_in_use(rotary, prefix), _original(rotary, prefix)
    if (kind := _type_of(rotary, prefix)) not in _CHANGING_TYPES:
        return [scaling, torch.tensor(used).bfloat16().tolist(), used if original not in (None, used) else None]
    config, options = rotary.config, {"layer_type": prefix[:-1]} if prefix else {}
    longest = int(getattr(rotary, f"{prefix}max_seq_len_cached", rotary.max_seq_len_cached))
    short, long = (
        ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, **options)
        for length in (None, longest if kind == "dynamic" else 2**40)
    )
    # Transformers works these out from the configuration, so only an edit counts.
    edits = [None if any(_is_rounding(used, x) for x, _ in (short, long)) else used]
    edits.append(None if original is None or _is_rounding(original, short[0]) else original)
    return [*edits, None if scaling in (short[1], long[1]) else scaling]


def _is_rounding(numbers: list[float], exact: torch.Tensor) -> bool:
    """`model.to(torch.bfloat16)` rounds the frequencies too, and a GPU's powers differ in their last digits."""
    found, exact = torch.tensor(numbers), exact.cpu()
    types = torch.float32, torch.bfloat16, torch.float16
    return found.shape == exact.shape and any(torch.allclose(found, exact.to(x).float(), 1e-5, 0) for x in types)


def _type_of(rotary: Any, prefix: str) -> Any:
    kind = getattr(rotary, "rope_type", "default")
    return kind.get(prefix[:-1]) if isinstance(kind, dict) else kind


def find_turn(ropes: list[tuple[str, Any, str]], keys: torch.Tensor, later: torch.Tensor, shift: int) -> Turn | None:
    """Which of `ropes` comes nearest to making `later` of `keys`, in `shift` positions. None if not turning does."""
    keys, later = keys.float(), later.float()
    best, least = None, torch.dist(keys, later) / 2
    for name, rotary, prefix in ropes:
        angles = shift * getattr(rotary, prefix + _FREQUENCIES).float().cpu()
        if angles.ndim != 1 or 2 * (pairs := len(angles)) > keys.shape[-1]:
            continue
        for is_interleaved in (False, True):
            x, y = (
                (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
                if is_interleaved
                else (slice(pairs), slice(pairs, 2 * pairs))
            )
            turned = keys.clone()
            turned[..., x] = keys[..., x] * angles.cos() - keys[..., y] * angles.sin()
            turned[..., y] = keys[..., x] * angles.sin() + keys[..., y] * angles.cos()
            if (distance := torch.dist(turned, later)) < least:
                best, least = Turn(name, prefix, is_interleaved), distance
    return best


def rope_of(decoder: Any, turn: Turn) -> lf.Rope:
    """Reads the frequencies in use, not the configuration: `model.to(torch.bfloat16)` rounds them."""
    rotary = decoder.get_submodule(turn.module)
    if (kind := _type_of(rotary, turn.prefix)) not in _FIXED_TYPES:
        why = "changes with the length of the sequence" if kind in _CHANGING_TYPES else "is unknown to Longfold"
        raise ValueError(
            f"enable: the model's RoPE of type {kind!r} {why}, so a basis format cannot undo it; "
            "use a format without a basis for the keys"
        )
    return lf.Rope(
        frequencies=getattr(rotary, turn.prefix + _FREQUENCIES),
        interleaved=turn.is_interleaved,
        attention_factor=getattr(rotary, f"{turn.prefix}attention_scaling", 1.0),
    )

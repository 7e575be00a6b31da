"""The arguments of a forward pass: which are served, and which of them its keys depend on."""

from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers import Cache

from longfold.transformers._active import cache_parameter, parameter_names
from longfold.transformers._columns import NewColumns

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")

# A cache either remembers these, or they change no key.
_UNDERSTOOD = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "logits_to_keep")
# Keywords with which Transformers' own attention keeps parts of a row apart, or lets them attend in both directions.
_OTHER_MASKS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "block_sequence_ids", "block_table")


def other_names(module: Any, vision: Any) -> tuple[str, ...]:
    """The inputs that a cache cannot compare. GPT-2, for one, adds an embedding of each token's type."""
    understood = _UNDERSTOOD if vision is None else (*_UNDERSTOOD, *TOKEN_TYPES, *vision.input_names)
    inner = [*parameter_names(module.base_model), *parameter_names(module)]
    return tuple(name for name in dict.fromkeys(inner) if name not in understood)


def has_others(names: tuple[str, ...], arguments: dict[str, Any]) -> bool:
    for name, value in arguments.items():
        if name in names and (isinstance(value, torch.Tensor) or (isinstance(value, list | tuple | dict) and value)):
            return True
    return False


def main_input(arguments: dict[str, Any]) -> torch.Tensor:
    inputs = arguments.get("inputs_embeds")
    if inputs is None:
        inputs = arguments.get("input_ids")
    if not isinstance(inputs, torch.Tensor) or inputs.ndim < 2 or inputs.numel() == 0:
        raise ValueError(
            "the model needs input_ids or inputs_embeds of [batch, tokens], with at least one token; "
            "for a prompt that does not continue the cached one, call cache.reset() first"
        )
    return inputs


def scored_columns(arguments: dict[str, Any], width: int) -> int:
    """How far back from the last of `width` new columns a model's head gives predictions."""
    kept = arguments.get("logits_to_keep")
    if isinstance(kept, torch.Tensor):
        return width - min(torch.arange(width)[kept.cpu()].flatten().tolist(), default=width)
    return kept or width


def refuse_what_cannot_be_served(decoder: Any, names: list[str], cache: Cache, arguments: dict[str, Any]) -> None:
    """`names` are the parameters of the `forward` that was called."""
    for name, value in arguments.items():
        if value is None:
            continue
        if value is cache and name not in names and name != "past_key_values":
            raise ValueError(f"the model would ignore a cache given as {name}; pass it as {cache_parameter(decoder)}")
        if isinstance(value, Cache) and value is not cache:
            raise ValueError(
                "the model was given two caches, and would ignore one; PEFT's prefix tuning, which adds its own, "
                "is not served"
            )
        if name in _OTHER_MASKS:
            raise ValueError(f"Longfold's cache does not serve packed sequences or blocks of tokens ({name})")
    if arguments.get("position_bias") is not None:
        raise ValueError("Longfold's cache does not serve position_bias")
    if arguments.get("return_shared_kv_states"):
        raise ValueError("Longfold's cache does not serve return_shared_kv_states: its keys and values stay in pages")
    # In training mode, gradient checkpointing keeps the cache from the layers.
    if decoder.training and (torch.is_grad_enabled() or getattr(decoder, "gradient_checkpointing", False)):
        raise ValueError("Longfold's cache does not serve training; call model.eval(), or train without the cache")
    if _setting(decoder, arguments, "output_attentions", False):
        raise ValueError("Longfold does not serve output_attentions: it never forms the attention weights")
    if not _setting(decoder, arguments, "is_causal", True):
        raise ValueError("Longfold's cache does not serve is_causal=False")
    if arguments.get("use_cache") is False:
        raise ValueError("a cache was given with use_cache=False; pass use_cache=True")


def of_row(arguments: dict[str, Any], new: NewColumns, row: int, columns: torch.Tensor) -> dict[str, Any]:
    """The decoder's arguments for some tokens of one row."""
    rows, own = len(new.counts), dict(arguments, attention_mask=None)
    for name, x in own.items():
        if name == "position_ids" and x is not None:
            own[name] = x.expand(*x.shape[:-2], rows, -1)[..., row : row + 1, columns]
        elif isinstance(x, torch.Tensor) and x.shape[:2] == (rows, new.width):
            own[name] = x[row : row + 1, columns]
        elif any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(x)):
            raise ValueError(f"with {name}, a model with recurrent states takes padding only before a row's tokens")
    return own


def joined_outputs(outputs: list[tuple[int, torch.Tensor, Any]], new: NewColumns) -> Any:
    """The decoder's output from those of single rows, with zeros for the padding."""

    def join(*parts: Any) -> Any:
        if not isinstance(parts[0], torch.Tensor):
            return parts[0]
        whole = parts[0].new_zeros(len(new.counts), new.width, parts[0].shape[-1])
        for (row, columns, _), part in zip(outputs, parts, strict=True):
            whole[row, columns] = part.flatten(0, -2)
        return whole if parts[0].ndim == 3 else whole.flatten(0, 1)  # A router's logits have no axis for rows.

    return pytree.tree_map(join, *(output for *_, output in outputs))


def _setting(decoder: Any, arguments: dict[str, Any], name: str, default: bool) -> bool:
    value = arguments.get(name)
    return bool(getattr(decoder.config, name, default) if value is None else value)

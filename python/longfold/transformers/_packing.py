"""Keeps the samples of a packed batch apart in a hybrid model.

The decoder's call is given the bounds in each form that one of its layers reads: `seq_idx` for the convolution and the
recurrence, and for attention `position_ids` that start again, and `cu_seq_lens_q`. Under torch.compile no shape and no
branch depends on the bounds, so one graph serves every packing; only `SampleBySample` breaks it.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from longfold.transformers._wrappers import ForwardWrapper, uncompiled

_TEXT_AND_PICTURE_AXES = 4  # Of `position_ids` in a multimodal model. Without the text's there are three.
_BOUNDS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class _Samples(NamedTuple):
    seq_idx: Tensor


class SampleBySample(ForwardWrapper):
    """For a recurrence that is not Longfold's, such as Mamba's. Transformers' PyTorch code cannot start one again."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.by_name(args, kwargs)
        if isinstance(mask := arguments.get("attention_mask"), _Samples):
            arguments |= {"attention_mask": None, "seq_idx": mask.seq_idx}
        if arguments.get("seq_idx") is None:
            return self.__wrapped__(*args, **kwargs)
        return self._run_each(arguments)

    @uncompiled
    def _run_each(self, arguments: dict[str, Any]) -> Any:
        others = {name: x for name, x in arguments.items() if name not in _BOUNDS}
        firsts = F.pad(arguments["seq_idx"].diff() != 0, (1, 0), value=True)
        if not firsts[:, 1:].any():
            return self.__wrapped__(**others)
        lengths = F.pad(firsts.flatten().nonzero().flatten(), (0, 1), value=firsts.numel()).diff().tolist()
        samples = others.pop("hidden_states").flatten(0, 1)[None].split(lengths, 1)
        outputs = [self.__wrapped__(hidden_states=x, **others) for x in samples]
        return torch.cat(outputs, 1)[0].unflatten(0, firsts.shape)


class SamplesAsMask(ForwardWrapper):
    """For a layer that hands its recurrence the mask but no keywords. A packed call has no mask of padding."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("seq_idx") is not None:
            kwargs["attention_mask"] = _Samples(kwargs["seq_idx"])
        return self.__wrapped__(*args, **kwargs)  # Reentrant checkpointing gives no gradient to a keyword.


def with_samples_apart(decoder: Any, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments for a call of the decoder without Longfold's cache, or None if they pack no samples."""
    inputs = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    has_bounds = any(arguments.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx"))
    has_cache = any(isinstance(x, Cache) for x in arguments.values())
    if inputs is None or not (has_bounds or (positions is not None and inputs.shape[1] > 1)):
        return None
    rows, width = inputs.shape[:2]
    is_padding_mask = isinstance(mask, Tensor) and mask.ndim == 2
    if mask is not None and not is_padding_mask and has_cache and not has_bounds:
        return None  # Positions then tell nothing: they may be those of padding, or of a tree of drafts.
    is_token = inputs.new_ones(rows, width, dtype=torch.bool)
    if is_padding_mask:
        is_token = arguments["attention_mask"][:, -width:].to(inputs.device) != 0

    starts = _starts(arguments, is_token)
    if has_cache:
        _require(~starts.any(), "packed sequences cannot go into a cache, which has one state for each row")
        return arguments | {"cu_seq_lens_q": None, "seq_idx": None} if has_bounds else None
    if not has_bounds and not torch.compiler.is_compiling() and not starts.any():
        return None
    if not has_bounds and torch.compiler.is_compiling() and _wants_cache(decoder, arguments):
        _require(~starts.any(), "a compiled model in evaluation takes packed sequences only with use_cache=False")
        return None

    if is_padding_mask:  # Transformers' attention ignores the bounds beside a mask, so padding becomes a sample.
        resumes = F.pad(is_token[:, 1:] & ~is_token[:, :-1], (1, 0))
        has_hole = (resumes & ~starts & (is_token.cumsum(1) > 1)).any()
        _require(~has_hole, "in a batch of packed sequences, padding may lie between samples but not within one")
        starts, mask = starts | F.pad(is_token[:, 1:] != is_token[:, :-1], (1, 0)), None
    changes = {"seq_idx": starts.cumsum(1, dtype=torch.int32), "attention_mask": mask, "use_cache": False}
    if has_bounds or is_padding_mask or (positions is not None and positions.ndim == 3):
        changes["position_ids"] = _restarted(positions, starts)
    return arguments | changes | _flash_bounds(decoder, starts)


def _starts(arguments: dict[str, Any], is_token: Tensor) -> Tensor:
    """[rows, columns]: whether a token begins a sample by any of the arguments, and is not the first of its row."""
    starts = torch.zeros_like(is_token)
    if (bounds := arguments.get("cu_seq_lens_q")) is not None:
        bounds, tokens = torch.as_tensor(bounds, device=starts.device).long(), starts.numel()
        if bounds.ndim != 1 or len(bounds) < 2:
            raise ValueError(f"cu_seq_lens_q has the shape {list(bounds.shape)}, but needs one axis of 2 or more")
        is_valid = (bounds[0] == 0) & (bounds.diff() >= 0).all() & (bounds[-1] <= tokens)
        _require(is_valid, "cu_seq_lens_q must begin with 0, never decrease, and end within the batch's tokens")
        starts = starts.new_zeros(tokens + 1).index_fill(0, bounds, True)[:-1].view_as(starts)
    if (samples := arguments.get("seq_idx")) is not None:
        if samples.shape != starts.shape:
            raise ValueError(f"seq_idx has the shape {list(samples.shape)}, but needs {list(starts.shape)}")
        starts = starts | F.pad(samples.diff() != 0, (1, 0)).to(starts.device)
    if (positions := arguments.get("position_ids")) is not None:
        starts = starts | _goes_back(positions.to(starts.device), is_token)
    return starts & (is_token.cumsum(1) > is_token) & is_token


def _goes_back(positions: Tensor, is_token: Tensor) -> Tensor:
    """Whether each column's position is no later than that of the last token before it."""
    if (text := _text_positions(positions)) is None:  # Those of a picture repeat, but only a first token has none.
        return (positions == 0).all(0)
    columns = torch.arange(is_token.shape[1], device=is_token.device)
    last_token = F.pad((columns * is_token).cummax(1).values[:, :-1], (1, 0))
    text = text.expand_as(is_token)
    return text <= text.gather(1, last_token)


def _text_positions(positions: Tensor | None) -> Tensor | None:
    if positions is None or positions.ndim == 2:
        return positions
    return positions[0] if len(positions) == _TEXT_AND_PICTURE_AXES else None


def _restarted(positions: Tensor | None, starts: Tensor) -> Tensor:
    """Positions whose text axis begins each sample with 0, which is how Transformers' masks find the samples."""
    columns = torch.arange(starts.shape[1], device=starts.device)
    text = _text_positions(positions)
    text = (columns if text is None else text.to(starts.device)).expand_as(starts)
    text = text - text.gather(1, (columns * starts).cummax(1).values)
    if positions is None or positions.ndim == 2:
        return text
    return torch.cat([text[None], positions[1 - _TEXT_AND_PICTURE_AXES :].to(text.device).expand(-1, *text.shape)])


def _flash_bounds(decoder: Any, starts: Tensor) -> dict[str, Any]:
    """Only FlashAttention reads these. Without them, it finds the samples by their positions in a batch of one."""
    bounds = longest = None
    if "flash" in str(decoder.config._attn_implementation):
        firsts = F.pad(starts[:, 1:], (1, 0), value=True).flatten().nonzero().flatten()
        bounds, longest = F.pad(firsts, (0, 1), value=starts.numel()).int(), starts.shape[1]
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def _wants_cache(decoder: Any, arguments: dict[str, Any]) -> bool:
    wanted = arguments.get("use_cache")
    return not decoder.training and bool(getattr(decoder.config, "use_cache", False) if wanted is None else wanted)


def _require(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)

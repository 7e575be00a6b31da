"""Fits a cache to a prompt of `generate`, which skips as many columns as the cache holds, whatever they are."""

from typing import Any

import torch

from longfold.transformers import _pictures
from longfold.transformers._contents import Contents
from longfold.transformers._marks import UNKNOWN, embedding_marks


def fit(
    model: Any, contents: Contents, prompt: torch.Tensor, pictured_ids: torch.Tensor | None, options: dict[str, Any]
) -> tuple[Contents, dict[str, Any]]:
    """As much of the prompt's start as the cache can keep, and the options without the pictures that this holds.

    `prompt` is [rows, columns] of ids and marks, on the host. Its last column is always left to be read.
    `pictured_ids` are its ids as they were given, if pictures came with them.
    """
    fewer, more = sorted((len(contents.rows), len(prompt)))
    if not contents.length or more % fewer:
        return contents.truncated(0), options
    # `generate` repeats each row for its beams or samples, and the prompt or the cache may be repeated already.
    cached_rows, given_rows = (torch.arange(more) * count // more for count in (len(contents.rows), len(prompt)))
    width = min(contents.length, prompt.shape[1] - 1)
    cached, given = contents.token_ids[cached_rows, :width], prompt[given_rows, :width]

    is_padding = torch.arange(width) < torch.tensor(contents.padding)[cached_rows, None]
    is_left_out = torch.zeros_like(is_padding)  # The caller need not give a cached picture again.
    if _pictures.has_vision(model.base_model):
        is_left_out = _pictures.placeholders(model.base_model, given) & (cached <= UNKNOWN) & ~is_padding
    is_same = is_padding | (is_left_out & (cached != UNKNOWN)) | _are_same_inputs(model, cached, given, is_left_out)
    if (mask := options.get("attention_mask")) is not None:
        is_same &= (mask[:, :width].cpu()[given_rows] == 0) == is_padding
    if (positions := _required_positions(model, options.get("position_ids"), prompt, is_padding)) is not None:
        is_same &= is_padding | (positions == contents.token_positions()[cached_rows, :width])
    shared = int(is_same.all(dim=0).cumprod(dim=0).sum())

    # `generate` guesses a missing mask, an unknown input may hide a jump in the positions, and some RoPEs turn every
    # key differently once the text is long.
    is_doubtful = (mask is None and shared <= max(contents.padding)) or contents.token_ids.eq(UNKNOWN).any()
    if is_doubtful or (contents.has_long_rope and shared < contents.length):
        shared = 0
    kept = _start_of(contents, shared)
    if kept.length and pictured_ids is not None:
        remaining = _pictures.without_held(model.base_model, pictured_ids, options, kept.length)
        kept, options = (contents.truncated(0), options) if remaining is None else (kept, remaining)
    if is_left_out[:, kept.length :].any():
        raise ValueError(
            "the prompt departs from the cached one, so its pictures must be read again, but some are missing; "
            "give the pixel values of them all"
        )
    if len(kept.rows) > len(prompt):
        kept = kept.selected(range(0, more, more // len(prompt)))
    return kept, options


def _required_positions(model: Any, given: Any, prompt: torch.Tensor, is_padding: torch.Tensor) -> torch.Tensor | None:
    """In the shape of `is_padding`. None if a row may go on from wherever it is, since RoPE sees only distances."""
    rows, width = is_padding.shape
    if isinstance(given, torch.Tensor) and given.shape in (prompt.shape, (1, prompt.shape[1])):
        return given[:, :width].cpu().repeat_interleave(rows // len(given), dim=0)
    return (~is_padding).cumsum(dim=1) - 1 if model.config.model_type == "gpt2" else None


def _are_same_inputs(model: Any, cached: torch.Tensor, given: torch.Tensor, is_skipped: torch.Tensor) -> torch.Tensor:
    """A token is also the same as its embedding."""
    is_same = (cached == given) & (cached != UNKNOWN)
    ids, marks = torch.maximum(cached, given), torch.minimum(cached, given)
    table = model.get_input_embeddings()
    is_mixed = (ids >= 0) & (marks < UNKNOWN) & ~is_skipped
    if is_mixed.any():
        distinct, places = ids[is_mixed].unique(return_inverse=True)
        with torch.no_grad():
            is_same[is_mixed] = embedding_marks(table(distinct.to(model.device))).cpu()[places] == marks[is_mixed]
    return is_same


def _start_of(contents: Contents, length: int) -> Contents:
    try:
        return contents.truncated(length)
    except ValueError:  # A sliding window or a recurrent state cannot go back so far.
        return contents.truncated(0)

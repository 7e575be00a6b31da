"""Fits a cache to a prompt of `generate`, which skips as many columns as the cache holds, whatever they are.

Rows are compared token by token, so the prompt may have other padding and another number of rows than the cache.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from longfold.transformers._contents import Contents
from longfold.transformers._marks import UNKNOWN, embedding_marks

_PREFILL_GAIN = 8  # One pass reads a prompt at least this many times as fast as single steps do.


@dataclass(frozen=True)
class Prompt:
    """The tensors are [rows, columns], on the host."""

    ids: torch.Tensor  # With marks.
    is_token: torch.Tensor
    positions: torch.Tensor | None  # If the caller has chosen them.
    is_left_out: torch.Tensor  # The placeholders of pictures that are not given. A cached one need not be.
    pictures: Sequence[tuple[int, int]]  # The first and the last column of each that is given.


def fit(model: Any, contents: Contents, prompt: Prompt) -> Contents:
    """As much of the prompt's start as the cache can keep. Each row's last token is left to be read."""
    kept = contents.truncated(0)
    if contents.length:
        shared, sources = zip(*(_best_row(model, contents, prompt, row) for row in range(len(prompt.ids))), strict=True)
        for earlier in (contents, *reversed(contents.checkpoints)):
            held = earlier.counts
            columns = _columns(prompt, [min(count, held[row]) for count, row in zip(shared, sources, strict=True)])
            with suppress(ValueError):  # A window or a state cannot go back so far, or a budget has no room.
                if prompt.is_token[:, :columns].any():
                    kept = earlier.selected(sources).laid_out(prompt.is_token[:, :columns])
                    if earlier is not contents:
                        kept = kept.with_checkpoints_of(contents.selected(sources))
                    break
    is_left_out = prompt.is_left_out & prompt.is_token
    unread = prompt.ids.shape[1] - kept.length
    if contents.recipe.geometry.resumes_by_token and unread * _PREFILL_GAIN > kept.length and not is_left_out.any():
        kept = contents.truncated(0)
    if is_left_out[:, kept.length :].any() and _has_lost_pictures(contents, kept):
        raise ValueError(
            "the prompt departs from the cached one, so its pictures must be read again, but some are missing; "
            "give the pixel values of them all"
        )
    return kept


def _has_lost_pictures(contents: Contents, kept: Contents) -> bool:
    """Otherwise a placeholder is an ordinary token, as it is to the model without a cache."""
    most = [int((each.token_ids <= UNKNOWN).sum(dim=1).max()) if each.length else 0 for each in (contents, kept)]
    return most[0] > most[1]


def _best_row(model: Any, contents: Contents, prompt: Prompt, row: int) -> tuple[int, int]:
    """How many of its tokens a cached row begins with, and which that is.

    `generate` repeats each row for its beams or samples, and the prompt or the cache may be repeated already.
    """
    rows, cached_rows = len(prompt.ids), len(contents.rows)
    first = row * cached_rows // rows
    sources = range(first, max((row + 1) * cached_rows // rows, first + 1))
    return max(((_shared_tokens(model, contents, x, prompt, row), x) for x in sources), key=lambda pair: pair[0])


def _shared_tokens(model: Any, contents: Contents, source: int, prompt: Prompt, row: int) -> int:
    is_token, cached = prompt.is_token[row], contents.row_ids(source)
    count = min(len(cached), int(is_token.sum()) - 1)
    if count <= 0:
        return 0
    cached, given, is_left_out = cached[:count], *(x[row, is_token][:count] for x in (prompt.ids, prompt.is_left_out))
    is_left_out = is_left_out & (cached <= UNKNOWN)
    is_same = (is_left_out & (cached != UNKNOWN)) | _are_same_inputs(model, cached, given, is_left_out)
    positions = contents.row_positions(source)[:count]
    if prompt.positions is None:  # Any later jump is marked in the ids, or settled by a picture.
        is_same[0] &= positions[0] == 0
    else:
        is_same &= positions == prompt.positions[row, is_token][:count]
    return int(is_same.cumprod(dim=0).sum())


def _columns(prompt: Prompt, counts: list[int]) -> int:
    """The most that hold no more than so many tokens of each row, and do not end within a picture."""
    columns = int((prompt.is_token.cumsum(dim=1) <= torch.tensor(counts)[:, None]).all(dim=0).sum())
    for first, last in sorted(prompt.pictures, reverse=True):
        columns = first if first < columns <= last else columns
    return columns


def _are_same_inputs(model: Any, cached: torch.Tensor, given: torch.Tensor, is_skipped: torch.Tensor) -> torch.Tensor:
    """A token is also the same as its embedding."""
    is_same = (cached == given) & (cached != UNKNOWN)
    ids, marks = torch.maximum(cached, given), torch.minimum(cached, given)
    table = model.get_input_embeddings()
    is_mixed = (ids >= 0) & (ids < len(table.weight)) & (marks < UNKNOWN) & ~is_skipped
    if is_mixed.any():
        distinct, places = ids[is_mixed].unique(return_inverse=True)
        device = "cpu" if table.weight.is_meta else table.weight.device
        with torch.no_grad():
            is_same[is_mixed] = embedding_marks(table(distinct.to(device))).cpu()[places] == marks[is_mixed]
    return is_same

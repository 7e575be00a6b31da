"""Checksums of tensors, worked out where the tensors lie. Those that files hold must never change."""

import functools
import hashlib
from collections import defaultdict

import numpy as np
import torch

from longfold.transformers._wrappers import uncompiled

_WORDS_A_ROW = 1024
# How many numbers are widened to 64 bits at a time: few enough for a CPU's cache, and enough to fill a GPU.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 1 << 18, 1 << 23
_PERIOD = 4093  # In words of 64 bits. It is a prime, so it falls in step with no matrix's rows or columns.
_TENSORS_AT_ONCE = 8  # So the working memory does not grow with the number of weights.
_ROWS_AT_ONCE = 16  # A CPU's prefetcher follows no more streams.


@uncompiled
def row_checksums(words: torch.Tensor) -> torch.Tensor:
    """From int32 [rows, width] to int64 [rows]: each row's sum with random odd factors, modulo 2^64."""
    factors = _factors(words.shape[1]).to(words.device, non_blocking=True)
    rows = max(_chunk(words) // words.shape[1], 1)
    return torch.cat([(part * factors).sum(dim=1) for part in words.split(rows)])


def tensor_digest(tensor: torch.Tensor) -> bytes:
    """Of every element, on any device. Floats count as bfloat16, in which most checkpoints come."""
    sums = []
    for part in tensor.detach().flatten().split(_chunk(tensor)):
        data = (part.bfloat16() if part.is_floating_point() else part).contiguous().view(torch.uint8)
        if (missing := -len(data) % (4 * _WORDS_A_ROW)) or data.storage_offset() % 4:
            data = torch.cat([data, data.new_zeros(missing)])
        sums.append(row_checksums(data.view(torch.int32).view(-1, _WORDS_A_ROW)))
    return hashlib.sha256(torch.cat(sums).cpu().numpy().tobytes()).digest()


def quick_checksums(tensors: list[torch.Tensor]) -> list[int]:
    """Of every bit, at the speed of memory: a GPU gets one launch for each large tensor, and is waited for once.

    Words that lie a multiple of the period apart are added up, so changes to them go unseen if they cancel exactly.
    """
    by_device = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor.detach())
    launched = {device: _checksums_on_one_device(own) for device, own in by_device.items()}
    found = {device: iter(checksums.tolist()) for device, checksums in launched.items()}
    return [next(found[tensor.device]) for tensor in tensors]


def _checksums_on_one_device(tensors: list[torch.Tensor]) -> torch.Tensor:
    groups = (tensors[first : first + _TENSORS_AT_ONCE] for first in range(0, len(tensors), _TENSORS_AT_ONCE))
    return torch.cat([row_checksums(_folded(group).view(torch.int32)) for group in groups])


def _folded(tensors: list[torch.Tensor]) -> torch.Tensor:
    """int64 [tensors, period]: each one's words, wrapped around at the period and added up."""
    folds = torch.zeros(len(tensors), _PERIOD, dtype=torch.int64, device=tensors[0].device)
    starts, rests = [], []
    for fold, tensor in zip(folds, tensors, strict=True):
        is_aligned = tensor.nbytes % 8 == 0 == tensor.storage_offset() * tensor.element_size() % 8
        if is_view := is_aligned and tensor.is_contiguous():
            words = tensor.view(-1).view(torch.int64)
        else:
            data = tensor.flatten().contiguous().view(torch.uint8)
            words = torch.cat([data, data.new_zeros(-len(data) % 8)]).view(torch.int64)
        count, rest = divmod(words.numel(), _PERIOD)
        if count:
            _add_rows(words.as_strided((count, _PERIOD), (_PERIOD, 1)), fold)
        if rest:
            starts.append(fold[:rest])
            rests.append(words[-rest:] if is_view else words[-rest:].clone())  # Or it would keep the copy alive.
    if rests:
        torch._foreach_add_(starts, rests)
    return folds


def _add_rows(rows: torch.Tensor, out: torch.Tensor) -> None:
    whole = rows.shape[0] // _ROWS_AT_ONCE * _ROWS_AT_ONCE if rows.is_cpu else 0
    torch.sum(rows[whole:] if whole else rows, dim=0, out=out)
    if whole:
        out += rows[:whole].view(-1, _ROWS_AT_ONCE, _PERIOD).sum(dim=1).sum(dim=0)


def _chunk(tensor: torch.Tensor) -> int:
    return _CHUNK_ON_CPU if tensor.is_cpu else _CHUNK_ON_GPU


@functools.cache
def _factors(count: int) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(hashlib.shake_128(b"longfold").digest(8 * count), "<i8") | 1)

"""Checksums of tensors, worked out where the tensors lie. Files hold them, so they must never change."""

import functools
import hashlib

import numpy as np
import torch

from longfold.transformers._wrappers import uncompiled

_WORDS_A_ROW = 1024
# How many numbers are widened to 64 bits at a time: few enough for a CPU's cache, and enough to fill a GPU.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 1 << 18, 1 << 23


@uncompiled
def row_checksums(words: torch.Tensor) -> torch.Tensor:
    """From int32 [rows, width] to int64 [rows]: each row's sum with random odd factors, modulo 2^64."""
    factors = _factors(words.shape[1]).to(words.device)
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


def _chunk(tensor: torch.Tensor) -> int:
    return _CHUNK_ON_CPU if tensor.is_cpu else _CHUNK_ON_GPU


@functools.cache
def _factors(count: int) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(hashlib.shake_128(b"longfold").digest(8 * count), "<i8") | 1)

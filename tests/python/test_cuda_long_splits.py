"""Batches so large that each block walks many pages, and the last rows are split. These tests need an NVIDIA GPU."""

import float64_attention
import numpy as np
import pytest
import torch
from cuda_support import NEEDS_CUDA, normal
from kernel_bounds import KERNEL_BOUNDS

import longfold as lf

pytestmark = NEEDS_CUDA

PAGE = 64
ROWS = 150
LENGTHS = (45 * PAGE + 7, 19 * PAGE, 11 * PAGE + 30)  # The rows take these in turn.
# Query heads, KV heads, and the sizes of keys and values. A latent has values of size zero.
SHAPES = [
    (16, 1, 576, 0),
    (5, 1, 576, 0),
    (20, 1, 128, 0),
    (16, 1, 288, 0),
    (16, 2, 512, 512),
    (12, 1, 512, 512),
    (3, 1, 576, 576),
    (8, 1, 320, 128),
    (16, 4, 192, 192),
    (16, 4, 192, 128),
    (24, 4, 64, 256),
    (16, 4, 104, 104),
    (48, 12, 40, 40),
    (12, 3, 128, 128),
    (8, 1, 128, 128),
    (16, 4, 80, 80),
    (6, 1, 64, 64),
]
VARIANTS = {
    "plain": {},
    "gains": {"large_channels": dict.fromkeys([3, 4, 9, 17, *range(20, 41)], (5,))},
    "gains that move": {"large_channels": {page: (5, page % 3, 6 + page // 3) for page in range(1, 44) if page % 5}},
    "many gains that move": {"large_channels": {page: range(page % 7, 64, 2 + page % 3) for page in range(44)}},
    "gains that drift": {"large_channels": {page: range(7 * page, 7 * page + 7) for page in range(44)}},
    "gains that jump": {"large_channels": {page: range(page % 6, 576, 6) for page in range(2, 30)}},
    "drafts over gains": {"queries": 3, "softcap": 5.0, "large_channels": {page: (page % 11,) for page in range(44)}},
    "drafts": {"queries": 3, "window": 1500, "softcap": 5.0},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("heads", "kv_heads", "key_dim", "value_dim"), SHAPES)
def test_int4_matches_float64(heads, kv_heads, key_dim, value_dim, variant):
    options = VARIANTS[variant]
    queries, window, softcap = options.get("queries", 1), options.get("window"), options.get("softcap")
    k = normal(max(LENGTHS), kv_heads, key_dim)
    k += normal(len(k) // PAGE + 1, kv_heads, key_dim).repeat_interleave(PAGE, dim=0)[: len(k)]
    v = normal(len(k) + 1, kv_heads, value_dim)[1:]
    q = normal(ROWS * queries, heads, key_dim) * 2
    large = {page: [j for j in channels if j < key_dim] for page, channels in options.get("large_channels", {}).items()}
    for page, channels in large.items():
        k[page * PAGE : (page + 1) * PAGE, :, channels] *= 32
    q[..., list(set(range(24)).union(*large.values()))] /= 32
    cache = lf.Cache(1, kv_heads, key_dim, value_dim=value_dim, window=window)
    originals = [cache.sequence() for _ in LENGTHS]
    for sequence, length in zip(originals, LENGTHS, strict=True):
        sequence.append(0, k[: length - queries], v[: length - queries])
        sequence.append(0, k[length - queries : length], v[length - queries : length])
    rows = [originals[row % len(LENGTHS)].fork() for row in range(ROWS)]

    out, lse = cache.attend(0, rows, q, counts=[queries] * ROWS, softcap=softcap, return_lse=True)
    for row in (0, 1, ROWS - 3, ROWS - 1):
        own = slice(row * queries, (row + 1) * queries)
        want, want_lse = float64_attention.attention(
            q[own].cpu().numpy(), *rows[row].read(0), window=window, softcap=softcap
        )
        got = out[own].to("cpu", torch.float64).numpy()
        assert np.linalg.norm(got - want) < KERNEL_BOUNDS["float16"] * np.linalg.norm(want)
        np.testing.assert_allclose(lse[own].cpu().numpy(), want_lse, atol=2e-3)


def test_a_warp_walks_more_pages_than_it_lists_at_once():
    k, v = normal(300 * PAGE + 9, 2, 128), normal(300 * PAGE + 10, 2, 128)[1:]
    q = normal(396, 8, 128) * 2
    cache = lf.Cache(1, 2, 128)
    original = cache.sequence()
    original.append(0, k, v)
    out = cache.attend(0, [original.fork() for _ in q], q)
    want, _ = float64_attention.attention(q[:1].cpu().numpy(), *original.read(0))
    assert np.linalg.norm(out[:1].cpu().numpy() - want) < KERNEL_BOUNDS["float16"] * np.linalg.norm(want)

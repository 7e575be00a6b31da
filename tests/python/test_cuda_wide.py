"""Many rows over heads of more than 256, and over latents. These tests need an NVIDIA GPU."""

import float64_attention
import numpy as np
import pytest
import torch
from cuda_support import NEEDS_CUDA, error, normal
from kernel_bounds import KERNEL_BOUNDS

import longfold as lf

pytestmark = NEEDS_CUDA

# Query heads, KV heads, and the sizes of keys and values. A latent has values of size zero.
SHAPES = [(8, 2, 512, 512), (16, 1, 576, 0), (5, 1, 576, 512), (6, 2, 288, 0), (3, 1, 64, 520), (4, 1, 264, 40)]
# Tokens, queries, and options of the cache and of the call.
CALLS = {
    "prompt": (333, 333, {}, {}),
    "chunk": (2500, 110, {}, {}),
    "options": (900, 150, {"window": 400}, {"softcap": 5.0, "scale": 0.1}),
}


def on_host(x):
    return x.to("cpu", torch.float64).numpy()


def assert_matches(out, lse, q, k, v, **options):
    want, want_lse = float64_attention.attention(on_host(q), k, v, **options)
    errors = np.linalg.norm(on_host(out) - want, axis=(1, 2)) / np.linalg.norm(want, axis=(1, 2))
    bound = KERNEL_BOUNDS[str(q.dtype).removeprefix("torch.")]
    assert errors.max() < bound
    np.testing.assert_allclose(on_host(lse), want_lse, atol=3 * bound)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("f16", torch.float16), ("bf16", torch.bfloat16), ("int4", torch.float16), ("tq3", torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize(("heads", "kv_heads", "key_dim", "value_dim"), SHAPES)
def test_prompts_match_float64(heads, kv_heads, key_dim, value_dim, name, dtype, call):
    tokens, queries, of_cache, options = CALLS[call]
    k, v = normal(tokens, kv_heads, key_dim + value_dim, dtype=dtype).split([key_dim, value_dim], dim=2)
    q = normal(queries, heads, key_dim, dtype=dtype)
    sequence = lf.Cache(1, kv_heads, key_dim, value_dim=value_dim, keys=name, values=name, **of_cache).sequence()
    sequence.append(0, k[:-queries], v[:-queries])
    held = [
        np.concatenate([old, on_host(new[-queries:])])
        for old, new in zip(sequence.read(0), (k, v if value_dim else k), strict=True)
    ]

    out, lse = sequence.step(0, q, k[-queries:], v[-queries:], return_lse=True, **options)
    assert_matches(out, lse, q, *held, **of_cache, **options)


def test_the_widest_pages_of_two_stages_are_restored():
    q, k, v = normal(400, 5, 576).split([3, 1, 1], dim=1)
    sequence = lf.Cache(1, 1, 576, keys="tq3-qjl", values="tq3-qjl").sequence()
    sequence.append(0, k, v)
    assert_matches(*sequence.attend(0, q, return_lse=True), q, *sequence.read(0))


def test_a_block_walks_more_pages_than_it_lists_at_once():
    k, q = normal(70 * 64 + 9, 1, 576), normal(600, 16, 576)
    sequence = lf.Cache(1, 1, 576, value_dim=0).sequence()
    sequence.append(0, k, k[..., :0])
    out, lse = sequence.attend(0, q, return_lse=True)
    assert_matches(out[-9:], lse[-9:], q[-9:], *sequence.read(0))


@pytest.mark.parametrize("name", ["f16", "int4"])
def test_a_bad_latent_reaches_only_the_queries_that_see_it(name):
    k, q = normal(600, 1, 576), normal(600, 4, 576)
    caches = [lf.Cache(1, 1, 576, value_dim=0, keys=name, values=name, hot_tokens=0) for _ in range(2)]
    clean, spoilt = (cache.sequence() for cache in caches)
    clean.append(0, k, k[..., :0])
    k[299, 0, 7] = torch.nan
    spoilt.append(0, k, k[..., :0])

    out = spoilt.attend(0, q)
    assert error(out[:256], clean.attend(0, q)[:256]) < KERNEL_BOUNDS["float16"]
    assert out[:299].isfinite().all()
    assert out[299:].isnan().all()


@pytest.mark.parametrize(("key_dim", "value_dim"), [(512, 512), (576, 512)])
def test_dense_tensors_with_a_mask(key_dim, value_dim):
    q, k, v = normal(1, 130, 6, key_dim), normal(1, 211, 2, key_dim), normal(1, 211, 2, value_dim + 8)[..., 8:]
    mask = normal(130, 211) > -0.5
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double().repeat_interleave(3, dim=2)) / key_dim**0.5
    weights = scores.masked_fill(~mask, -torch.inf).softmax(dim=-1)
    want = torch.einsum("bhqk,bkhd->bqhd", weights, v.double().repeat_interleave(3, dim=2))
    assert error(lf.attention(q, k, v, layout="bshd", mask=mask), want) < KERNEL_BOUNDS["float16"]


@pytest.mark.parametrize(("name", "heads"), [("f16", 16), ("f16", 128), ("int4", 16), ("int4", 128)])
def test_steps_over_a_latent_replay(name, heads):
    # No other test has this seed, so the capture is the first to need its rotation's columns.
    cache = lf.Cache(1, 1, 576, value_dim=0, keys=name, values=name, seed=heads)
    sequences = [cache.sequence() for _ in range(3)]
    for sequence, length in zip(sequences, (3000, 0, 190), strict=True):
        k = normal(length, 1, 576)
        k[100:400, :, 5] *= 32
        sequence.append(0, k, k[..., :0])
        sequence.reserve(70)
    tokens = normal(70, 3, heads + 1, 576)
    tokens[:, :, :heads, 5] /= 32
    inputs = tokens[0].clone()
    q, k = inputs.split([heads, 1], dim=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = cache.step(0, sequences, q, k, k[..., :0], return_lse=True)
    for token in tokens:
        inputs.copy_(token)
        graph.replay()
    cache.check()
    for row, sequence in enumerate(sequences):
        assert_matches(out[row : row + 1], lse[row : row + 1], q[row : row + 1], *sequence.read(0))
    graph.replay()  # There is no room left.
    assert out.isnan().all()

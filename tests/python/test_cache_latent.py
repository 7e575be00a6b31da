"""A cache with `value_dim=0`, whose keys are also its values, against attention in float64."""

import numpy as np
import pytest
from array_kinds import normal, relative_error
from cuda_support import NEEDS_CUDA
from float64_attention import attention

import longfold as lf


def latent_cache(name, dim, device="cpu", heads=2, **options):
    return lf.Cache(1, heads, dim, **{"value_dim": 0, "keys": name, "values": name, "device": device} | options)


def latents(tokens, dim):
    """They share an offset, and one channel is large enough to get a gain."""
    x = normal(tokens, 2, dim, seed=1) + 2
    x[..., 5] *= 30
    return x


@pytest.mark.parametrize("device", ["cpu", "reference", pytest.param("cuda", marks=NEEDS_CUDA)])
@pytest.mark.parametrize("dim", [40, 576])
@pytest.mark.parametrize("name", ["f16", "bf16", "int8", "int4", "tq4", "tq3", "tq2"])
def test_attention_is_over_the_stored_keys(name, dim, device):
    k, sequence = latents(300, dim), latent_cache(name, dim, device, hot_tokens=10).sequence()
    sequence.append(0, k, k[..., :0])
    sequence.truncate(250)  # It cuts a page short.
    sequence.append(0, k[250:], k[250:, :, :0])
    keys, values = sequence.read(0)
    assert np.array_equal(keys, values)
    assert relative_error(keys, k) < 0.3
    for queries in (1, 9):
        q = 0.1 * normal(queries, 6, dim, seed=2)
        assert relative_error(sequence.attend(0, q), attention(q, keys, keys)[0]) < 2e-3


def test_a_step_sees_its_own_tokens_exactly_within_a_window():
    k, q = latents(200, 64), 0.1 * normal(200, 4, 64, seed=2)
    found = latent_cache("int4", 64, window=70, hot_tokens=0).sequence().step(0, q, k, k[..., :0])
    assert relative_error(found, attention(q, k, k, window=70)[0]) < 1e-4


def test_it_is_stored_and_saved_once(tmp_path):
    k, q, sizes = latents(400, 64), normal(1, 2, 64, seed=2), []
    for value_dim in (64, 0):
        cache = latent_cache("int4", 64, value_dim=value_dim)
        (sequence := cache.sequence()).append(0, k, k[..., :value_dim])
        sequence.save(tmp_path / "file")
        sizes.append(np.array([cache.nbytes, (tmp_path / "file").stat().st_size]))
    assert (sizes[1] < 0.55 * sizes[0]).all()
    assert np.array_equal(lf.load(tmp_path / "file", device="cpu").attend(0, q), sequence.attend(0, q))
    with pytest.raises(lf.FileError, match="value_dim is 0 in the file"):
        latent_cache("int4", 64, value_dim=64).load(tmp_path / "file")


def test_what_it_does_not_serve_is_refused():
    for name, options in [("int4", {"values": "int8"}), ("basis-tq4", {}), ("tq4-qjl", {})]:
        with pytest.raises(ValueError, match="the same format, without a basis or qjl"):
            latent_cache(name, 64, **options)
    with pytest.raises(ValueError, match="served on the CPU and on CUDA"):
        latent_cache("int4", 64, "webgpu")
    with pytest.raises(ValueError, match=r"the cache takes \[3, 2, 0\]"):
        latent_cache("int4", 64).sequence().append(0, latents(3, 64), latents(3, 64))

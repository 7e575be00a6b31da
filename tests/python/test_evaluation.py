"""The measurements behind `longfold eval`, each against a slower and plainer way of taking it."""

import os
import sysconfig

import numpy as np
import pytest
import torch
from tiny_models import random_tokens, tiny_model

import longfold as lf
from longfold._evaluation.capture import Capture
from longfold._evaluation.comparison import Comparison, kl_divergence
from longfold._evaluation.peer import PeerCache
from longfold._evaluation.settings import Formats, Peer, Tiers
from longfold.transformers import enable


def ignore_progress(tokens):
    pass


def installed_peer(text):
    peer = Peer.parse(text)
    if package := peer.missing_package():
        pytest.skip(f"needs {package}")
    return peer


@pytest.fixture(autouse=True)
def _ninja_on_the_path(monkeypatch):
    """quanto compiles an extension on first use, and the environment that holds ninja may not be activated."""
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)


def test_kl_divergence_runs_from_the_reference():
    p, q = torch.tensor([0.5, 0.5]), torch.tensor([0.9, 0.1])
    assert kl_divergence(p.log(), q.log() + 7) == pytest.approx(0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1))


@pytest.mark.parametrize("tiers", [Tiers(), Tiers(hot_tokens=10, exact_prefix=0), Tiers(0, 70)], ids=str)
def test_tiers_name_the_tokens_that_the_cache_compresses(tiers):
    k = np.random.default_rng(0).standard_normal((330, 1, 32)).astype(np.float16)
    sequence = lf.Cache(layers=1, kv_heads=1, head_dim=32, device="cpu", **vars(tiers)).sequence()
    for start, end in [(0, 190), *((position, position + 1) for position in range(190, 330))]:
        sequence.append(0, k[start:end], k[start:end])
        changed = (sequence.read(0)[0] != k[:end]).any(axis=(1, 2))
        assert np.flatnonzero(changed).tolist() == list(tiers.compressed(end))


@pytest.mark.parametrize("architecture", ["llama", "qwen2-sliding"])
@torch.no_grad()
def test_the_shared_prefill_scores_as_a_real_run_does(architecture):
    model, tokens = tiny_model(architecture), random_tokens(1, 300)
    comparison = Comparison(model, tokens[0, :250].tolist(), tokens[0, 250:].tolist(), Tiers(), ignore_progress)
    comparison.score_transformers(ignore_progress)
    score = comparison.score_longfold(Formats("tq3", "int4"), "cpu", ignore_progress)

    expected = model(tokens).logits[0, 250:]
    cache = enable(model, keys="tq3", values="int4", dtype="f16", device="cpu")
    model(tokens[:, :250], past_key_values=cache)
    found = torch.cat([model(token, past_key_values=cache).logits[0] for token in tokens[:, 250:].split(1, dim=1)])
    assert score.kl_divergence == pytest.approx(np.mean(list(map(kl_divergence, expected, found))), rel=0.05)
    assert score.cache_bytes == cache.nbytes


@pytest.mark.parametrize("settings", ["quanto", "quanto,0,-1,32", "hqq"])
def test_the_peer_keeps_the_same_tokens_exact_and_counts_its_scales(settings):
    peer, config = installed_peer(settings), tiny_model().config
    true = [tuple(torch.randn(2, 1, 2, 330, 16)) for _ in range(2)]
    cache = PeerCache(peer, Tiers(), config, [(k[:, :, :200], v[:, :, :200]) for k, v in true])
    for layer, (k, v) in enumerate(true):
        cache.decoded.update(k[:, :, 200:], v[:, :, 200:], layer)
    cache.compress_aged_tokens()

    for layer, pair in zip(cache.decoded.layers, true, strict=True):
        for decoded, x in zip((layer.keys, layer.values), pair, strict=True):
            assert (decoded != x).any(dim=(0, 1, 3)).nonzero().flatten().tolist() == list(range(4, 196))
            assert (decoded - x).norm() < 0.1 * x.norm()
    numbers_per_token = 2 * 2 * 2 * 16
    assert cache.nbytes == numbers_per_token * (192 * (0.5 + 4 / peer.group_size) + 138 * 2)


@torch.no_grad()
def test_the_peer_scores_in_runs_as_it_would_token_by_token():
    model, tokens, peer = tiny_model(), random_tokens(1, 340), installed_peer("quanto")
    comparison = Comparison(model, tokens[0, :250].tolist(), tokens[0, 250:].tolist(), Tiers(), ignore_progress)
    comparison.score_transformers(ignore_progress)

    cache, divergences = PeerCache(peer, Tiers(), model.config, comparison._keys_and_values), []
    for token, expected in zip(tokens[:, 250:].split(1, dim=1), model(tokens).logits[0, 250:], strict=True):
        divergences.append(kl_divergence(expected, model(token, past_key_values=cache.decoded).logits[0, 0]))
        cache.compress_aged_tokens()
    assert comparison.score_peer(peer, ignore_progress).kl_divergence == pytest.approx(np.mean(divergences), rel=0.02)


def test_the_capture_is_small_and_whole():
    capture = Capture.load()
    assert capture.k.shape == capture.v.shape == (4, 1152, 3, 64)
    assert capture.q.shape == (4, 64, 9, 64)
    assert all(x.dtype == np.float16 and np.isfinite(x).all() for x in (capture.q, capture.k, capture.v))
    assert capture.q.nbytes + capture.k.nbytes + capture.v.nbytes < 4_000_000

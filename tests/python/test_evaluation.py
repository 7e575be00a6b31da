"""The measurements behind `longfold eval`, each against a slower and plainer way of taking it."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from architecture_sweep import small_model
from cli_support import CAPTURE
from tiny_models import random_tokens, tiny_model
from transformers import DynamicCache

import longfold as lf
from longfold._evaluation.capture import Capture
from longfold._evaluation.comparison import Comparison, kl_divergence
from longfold._evaluation.needles import Haystack
from longfold._evaluation.outliers import channel_factors, planted
from longfold._evaluation.peer import PeerCache
from longfold._evaluation.plot import Point, draw
from longfold._evaluation.reading import Reading
from longfold._evaluation.scores import interval_of_mean, summarize
from longfold._evaluation.settings import LayerFormats, Outliers, Peer, Trial
from longfold._formats import Tiers
from longfold.transformers import enable


def ignore_progress(tokens):
    pass


def encode(text):
    return list(text.encode())


def read(model, tokens, prompt_length):
    return Reading(model, tokens[:prompt_length], tokens[prompt_length:], Tiers(), ignore_progress)


def installed_peer(text):
    peer = Peer.parse(text)
    if package := peer.missing_package():
        pytest.skip(f"needs {package}")
    return peer


@pytest.fixture(autouse=True)
def _quanto_without_its_extension(monkeypatch):
    """On first use, quanto would spend over a minute compiling this one function."""

    def unpack(packed, bits):
        return torch.cat([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)])

    if not Peer.parse("quanto4").missing_package():
        monkeypatch.setattr("optimum.quanto.library.extensions.cpp.ext._lib", SimpleNamespace(unpack=unpack))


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
def test_one_prefill_and_runs_of_tokens_score_as_decoding_does(architecture):
    model, tokens = tiny_model(architecture), random_tokens(1, 340)
    reading, trial = read(model, tokens[0].tolist(), 230), Trial(LayerFormats.parse("tq4+tq2/int4@0"))
    comparison = Comparison(reading)
    own = summarize([comparison.score_transformers(ignore_progress)])
    score = summarize([comparison.score_longfold(trial, "cpu", ignore_progress)])

    expected = model(tokens).logits[0, 230:]
    cache = enable(model, keys=["tq2", "tq4"], values=["int4", "tq4"], dtype="f16", device="cpu")
    model(tokens[:, :230], past_key_values=cache)
    found = torch.cat([model(token, past_key_values=cache).logits[0] for token in tokens[:, 230:].split(1, dim=1)])

    def perplexity(logits):
        return np.exp(-logits.double().log_softmax(dim=-1)[range(109), tokens[0, 231:]].mean().item())

    divergence = np.mean(list(map(kl_divergence, expected[:-1], found[:-1])))
    assert own["perplexity"] == pytest.approx(perplexity(expected), rel=1e-5)
    assert score["perplexity"] == pytest.approx(perplexity(found), rel=1e-3)
    assert score["kl_divergence"] == pytest.approx(divergence, rel=0.01)
    assert (score["cache_bytes"], score["bytes_per_token"]) == (cache.nbytes, cache.nbytes / 340)
    in_runs = reading.predict(reading.longfold_cache(trial, "cpu", ignore_progress), ignore_progress).logits
    assert max(map(kl_divergence, found, in_runs)) < 0.01 * divergence


@pytest.mark.parametrize("kind", ["qwen3_next", "lfm2", "jamba", "deepseek_v3", "gemma4_text", "llama4_text"])
@torch.no_grad()
def test_a_model_that_keeps_more_than_keys_and_values_scores_as_decoding_does(kind):
    model, tokens = small_model(kind), random_tokens(1, 300)
    expected = model(tokens, use_cache=False).logits[0, 276:-1]
    comparison = Comparison(read(model, tokens[0].tolist(), 276))
    own = comparison.score_transformers(ignore_progress)
    score = comparison.score_longfold(Trial(LayerFormats.parse("tq3")), "cpu", ignore_progress)

    cache = enable(model, "tq3", device="cpu")
    model(tokens[:, :276], past_key_values=cache, logits_to_keep=1)
    found = torch.cat([model(token, past_key_values=cache).logits[0] for token in tokens[:, 276:].split(1, dim=1)])
    assert own.log_probs == pytest.approx(expected.log_softmax(dim=-1)[range(23), tokens[0, 277:]].numpy(), abs=1e-3)
    assert np.median(score.divergences) == pytest.approx(np.median(list(map(kl_divergence, expected, found))), rel=0.05)
    assert score.cache_bytes == cache.nbytes


@torch.no_grad()
def test_a_prompt_in_chunks_and_planted_outliers_score_as_they_do_in_the_model():
    model, tokens = tiny_model("qwen2"), random_tokens(1, 440)
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.k_proj.bias)
    expected, weights = model(tokens).logits[0, 420:-1], [x.clone() for x in model.parameters()]
    comparison, formats, outliers = (
        Comparison(read(model, tokens[0].tolist(), 420)),
        LayerFormats.parse("tq3"),
        Outliers((1, 5), 4),
    )
    comparison.score_transformers(ignore_progress)

    scores = []
    for trial in (Trial(formats), Trial(formats, prefill_chunk_size=100), Trial(formats, outliers=outliers)):
        with planted(model, trial.outliers):
            cache = enable(model, "tq3", device="cpu")
            for chunk in tokens[:, :420].split(trial.prefill_chunk_size or 420, dim=1):
                model.model(chunk, past_key_values=cache)
            found = model(tokens[:, 420:-1], past_key_values=cache).logits[0]
        scores.append(comparison.score_longfold(trial, "cpu", ignore_progress).divergences)
        assert scores[-1] == pytest.approx(list(map(kl_divergence, expected, found)), rel=0.02)
    assert not any(other == pytest.approx(scores[0], rel=0.1) for other in scores[1:])
    assert all(map(torch.equal, model.parameters(), weights))


@pytest.mark.parametrize(
    ("text", "factors"), [("3x8", {1, 8}), ("1:3/4", {1, 0.25}), ("randomx4", {0.25, 0.5, 1, 2, 4})]
)
def test_outliers_scale_both_channels_of_a_pair_alike(text, factors):
    first, second = channel_factors(Outliers.parse(text), 64).view(2, -1).tolist()
    assert (first, set(first), str(Outliers.parse(text))) == (second, factors, text)


@pytest.mark.parametrize(
    ("architecture", "pair", "message"),
    [("qwen3", 1, "go straight to a RoPE"), ("gpt2", 1, "go straight to a RoPE"), ("llama", 8, "they have 0 to 7")],
)
def test_outliers_that_would_change_a_model_are_refused(architecture, pair, message):
    model = tiny_model(architecture)
    weights = [x.clone() for x in model.parameters()]
    with pytest.raises(ValueError, match=message), planted(model, Outliers((pair,), 8)):
        pass
    assert all(map(torch.equal, model.parameters(), weights))


def test_the_interval_holds_the_true_mean_nineteen_times_in_twenty():
    """The values are skewed, and come in runs of four."""
    random, hits = np.random.default_rng(1), []
    for _ in range(200):
        low, high = interval_of_mean([mean * random.exponential(size=130).repeat(4) for mean in (1, 3)])
        hits.append(low < 2 < high)
    assert 0.89 < np.mean(hits) < 0.98
    assert interval_of_mean([np.ones(16)]) is None


def test_needles_lie_at_every_depth_of_the_cold_tier_and_count_only_when_exact():
    haystack = Haystack.plant(encode("~" * 2000), 8, Tiers(), encode)
    prompt, questions = bytes(haystack.prompt).decode(), bytes(haystack.questions).decode()
    cold, needles = Tiers().compressed(len(prompt)), list(re.finditer("[^~]+", prompt))
    assert haystack == Haystack.plant(encode("~" * 2000), 8, Tiers(), encode)
    assert len(prompt + questions) == 2000
    for ends in zip(*((needle.start(), needle.end() - 1) for needle in needles), strict=True):
        assert [8 * cold.index(end) // len(cold) for end in ends] == list(range(8))
    assert sorted(needle[0].strip() for needle in needles) == sorted(questions.strip().splitlines())
    assert [questions[answer] for answer in haystack.answers] == re.findall(r"\d{5}", questions)

    predicted = [*haystack.questions[1:], 0]
    assert haystack.retrieval(predicted) == 1
    for wrong in (haystack.answers[0].start, haystack.answers[5].stop - 1, haystack.answers[6].stop):
        predicted[wrong - 1] = 0
    assert haystack.retrieval(predicted) == 6 / 8


def test_needles_are_answered_through_the_cache_under_test():
    model, tokens = tiny_model(), random_tokens(1, 400)
    answered = model.generate(tokens, max_new_tokens=40, do_sample=False)[0].tolist()
    haystack = Haystack(answered[:399], answered[399:], [slice(start, start + 5) for start in range(1, 41, 5)])
    comparison = Comparison(read(model, tokens[0].tolist(), 390), (haystack, read(model, answered, 399)))
    assert comparison.score_transformers(ignore_progress).needle_retrieval == 1
    assert comparison.score_longfold(Trial(LayerFormats.parse("f16")), "cpu", ignore_progress).needle_retrieval == 1
    assert comparison.score_longfold(Trial(LayerFormats.parse("tq2")), "cpu", ignore_progress).needle_retrieval < 1


@pytest.mark.parametrize(
    ("settings", "bits", "error"),
    [
        ("q8_0", 8.5, 0.006),
        ("q4_0", 4.5, 0.1),
        ("quanto4", 4.5, 0.1),
        ("quanto4:0:-1:32", 5, 0.1),
        ("quanto2", 2.5, 0.5),
        ("hqq4", 4.5, 0.1),
        ("hqq2", 2.5, 0.5),
    ],
)
def test_the_peer_keeps_the_same_tokens_exact_and_counts_its_scales(settings, bits, error):
    peer, config = installed_peer(settings), tiny_model().config
    true = [tuple(torch.randn(2, 1, 2, 390, 64)) for _ in range(2)]
    cache = PeerCache(peer, Tiers(), config, DynamicCache([(k[:, :, :260], v[:, :, :260]) for k, v in true]))
    for layer, (k, v) in enumerate(true):
        cache.update(k[:, :, 260:], v[:, :, 260:], layer)
    cache.compress_aged_tokens()

    for layer, pair in zip(cache.layers, true, strict=True):
        for decoded, x in zip((layer.keys, layer.values), pair, strict=True):
            assert (decoded != x.half()).any(dim=(0, 1, 3)).nonzero().flatten().tolist() == list(range(64, 256))
            assert error / 2 < (decoded - x)[:, :, 64:256].norm() / x[:, :, 64:256].norm() < error
    numbers_per_token = 2 * 2 * 2 * 64
    assert cache.nbytes == numbers_per_token * (192 * bits / 8 + 198 * 2)


@pytest.mark.parametrize(("head_dim", "sizes"), [(64, (64, 64)), (128, (128, 64)), (192, (64, 64)), (96, (1, 1))])
def test_q4_0_is_rotated_as_in_llama_cpp(head_dim, sizes):
    x = torch.randn(1, 2, 256, head_dim, generator=torch.Generator().manual_seed(0)).half().float()
    layer = PeerCache(installed_peer("q4_0"), Tiers(), tiny_model().config, DynamicCache([(x, x)])).layers[0]
    for decoded, size in zip((layer.keys, layer.values), sizes, strict=True):
        hadamard = np.array([[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)]) / np.sqrt(size)
        true, found = ((y[:, :, 64:128].numpy().reshape(-1, size) @ hadamard).reshape(-1, 32) for y in (x, decoded))
        scale = np.take_along_axis(true, abs(true).argmax(axis=1, keepdims=True), axis=1) / -8
        expected = np.floor(true / scale + 0.5).clip(-8, 7) * scale.astype(np.float16)
        assert np.isclose(found, expected, atol=1e-4).mean() > 0.995  # The rest are ties, settled in float32.


@torch.no_grad()
def test_the_peer_scores_in_runs_as_it_would_token_by_token():
    model, tokens, peer = tiny_model(), random_tokens(1, 340), installed_peer("quanto4")
    reading = read(model, tokens[0].tolist(), 250)
    comparison = Comparison(reading)
    comparison.score_transformers(ignore_progress)

    cache, divergences = reading.peer_cache(peer), []
    for token, expected in zip(tokens[:, 250:-1].split(1, dim=1), model(tokens).logits[0, 250:-1], strict=True):
        divergences.append(kl_divergence(expected, model(token, past_key_values=cache).logits[0, 0]))
        cache.compress_aged_tokens()
    found = comparison.score_peer(peer, ignore_progress).divergences
    assert found.mean() == pytest.approx(np.mean(divergences), rel=0.02)


def test_the_plot_keeps_twenty_labels_apart():
    crowd = [Point(f"basis-tq4+int8@{n}", 6800 + 40 * (n % 4), 0.002 + 0.0003 * n, n % 3 == 0) for n in range(17)]
    points = [*crowd, Point("f16", 23040, 1e-6, False), Point("q8_0", 12400, 3e-5, True), Point("tq2", 4000, 1, False)]
    figure = draw([*points, Point("bf16", 23040, 0, False)], "a $ model $")
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert axes.get_yscale() == "log"
    assert sorted(text.get_text() for text in axes.texts) == sorted(point.name for point in points)
    assert "bf16" in figure.texts[0].get_text()

    boxes = [artist.get_window_extent() for artist in (*axes.texts, axes.get_legend())]
    centres = axes.transData.transform([(point.bytes_per_token, point.kl_divergence) for point in points])
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert not any(box.count_contains(centres) for box in boxes)
    assert all(axes.bbox.count_contains(box.get_points()) == 2 for box in boxes)


def test_the_capture_is_small_and_whole():
    capture = Capture.load(CAPTURE)
    assert capture.k.shape == capture.v.shape == (4, 1152, 3, 64)
    assert capture.q.shape == (4, 64, 9, 64)
    assert all(x.dtype == np.float16 and np.isfinite(x).all() for x in (capture.q, capture.k, capture.v))
    assert capture.q.nbytes + capture.k.nbytes + capture.v.nbytes < 4_000_000

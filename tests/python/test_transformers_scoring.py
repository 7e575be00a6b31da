"""A forward pass that returns predictions gives those of decoding, so a user's own benchmark sees the format's loss."""

import pytest
import torch
from plug_in_support import assert_same_logits, feed, generate, left_padding, relative_error
from tiny_models import random_tokens, tiny_model
from transformers import DynamicCache

from longfold.transformers import _scoring, enable, predict, score

TOKENS = random_tokens(2, 150)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def lossy_cache(model):
    """It compresses a page at 72 tokens and at 136."""
    return enable(model, "tq2", dtype="f32", hot_tokens=8, exact_prefix=0, device="cpu")


def assert_alike(found, decoded, exact):
    """A rounding may tip a code over, so they need not be equal."""
    assert relative_error(found, decoded) < 0.05 * relative_error(exact, decoded) > 0.002


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5-multimodal"])
def test_one_pass_scores_as_decoding_does(architecture):
    model, mask = tiny_model(architecture), left_padding([0, 30], 150)
    found = model(
        TOKENS, attention_mask=mask, position_ids=mask.cumsum(dim=1) - 1, past_key_values=lossy_cache(model)
    ).logits
    for row, padding in enumerate([0, 30]):
        tokens = TOKENS[[row], padding:]
        decoded = feed(model, lossy_cache(model), tokens, [60, *[1] * (90 - padding)])
        assert_alike(found[[row], padding:], decoded, model(tokens).logits)


@pytest.mark.parametrize("kept", [20, torch.arange(130, 150)], ids=["a count", "indices"])
def test_the_tokens_before_the_first_prediction_are_a_prompt(kept):
    model = tiny_model()
    cache = lossy_cache(model)
    first = model(TOKENS[:, :131], past_key_values=cache, logits_to_keep=1).logits
    decoded, exact = torch.cat([first, feed(model, cache, TOKENS[:, 131:], 1)], dim=1), model(TOKENS).logits[:, 130:]
    assert_same_logits(first, exact[:, :1])
    assert_alike(model(TOKENS, past_key_values=lossy_cache(model), logits_to_keep=kept).logits, decoded, exact)


def test_a_prompt_attends_over_itself_exactly():
    model = tiny_model()
    assert_same_logits(generate(model, TOKENS, lossy_cache(model)).logits[0], model(TOKENS).logits[:, -1])
    assert_same_logits(model.model(TOKENS, past_key_values=lossy_cache(model))[0], model.model(TOKENS)[0])


def forced_logits(model, cache, text, prompt_tokens, **options):
    """Those of a generation that is made to follow `text`."""

    def force(so_far, scores):
        return torch.full_like(scores, -1e9).scatter(1, text[:, so_far.shape[1], None], 0.0)

    options |= {"max_new_tokens": text.shape[1] - prompt_tokens, "logits_processor": [force]}
    return torch.stack(generate(model, text[:, :prompt_tokens], cache, **options).logits, dim=1)


@pytest.mark.parametrize(("prompt_tokens", "chunk"), [(1, None), (140, None), (140, 50)])
def test_predict_gives_the_logits_of_generate(prompt_tokens, chunk, monkeypatch):
    monkeypatch.setattr(_scoring, "_PREDICTIONS_A_PASS", 90)
    model, text = tiny_model(), random_tokens(2, 240)
    cache, exact = lossy_cache(model), model(text).logits[:, prompt_tokens - 1 : -1]
    found = torch.cat(list(predict(model, text, cache, prompt_tokens=prompt_tokens, prefill_chunk_size=chunk)), dim=1)
    decoded = forced_logits(model, lossy_cache(model), text, prompt_tokens, prefill_chunk_size=chunk)
    assert_alike(found[:, :-1], decoded, exact)
    assert cache.get_seq_length() == 240


def test_predict_gives_the_logits_of_decoding_under_a_memory_budget(monkeypatch):
    monkeypatch.setattr(_scoring, "_PREDICTIONS_A_PASS", 150)
    model, text = tiny_model(), random_tokens(1, 330)
    options = {"dtype": "f32", "hot_tokens": 8, "exact_prefix": 0, "device": "cpu"}
    cache = enable(model, memory_budget="280kB", max_tokens=2000, **options)
    found = torch.cat(list(predict(model, text, cache)), dim=1)
    keys, values = map(list, zip(*cache.formats, strict=True))
    assert_alike(found, feed(model, enable(model, keys=keys, values=values, **options), text, 1), model(text).logits)
    with pytest.raises(ValueError, match="max_tokens=2000"):
        score(model, random_tokens(1, 1671), cache)
    assert cache.get_seq_length() == 330


def test_score_gives_each_token_its_probability():
    model = tiny_model()
    text = torch.cat([random_tokens(1, 290), TOKENS[:1, :5]], dim=1)
    text = generate(model, text, max_new_tokens=5).sequences
    own = model(text, labels=text)
    found = score(model, text[0].tolist(), DynamicCache())
    assert_same_logits(found.log_probs, own.logits[0].log_softmax(dim=-1)[range(299), text[0, 1:]])
    assert found.is_greedy.tolist() == (own.logits[0, :-1].argmax(dim=-1) == text[0, 1:]).tolist()
    assert found.is_greedy[-5:].all()
    assert found.perplexity == pytest.approx(own.loss.exp().item(), rel=1e-4)

    cache = enable(model, "int4", dtype="f32", hot_tokens=1024)
    score(model, text[:, :20], cache)
    assert_same_logits(score(model, text[:, 20:], cache, prompt_tokens=24).log_probs, found.log_probs[None, 43:])
    assert relative_error(score(model, text[0], lossy_cache(model)).log_probs, found.log_probs) > 0.01


@pytest.mark.parametrize(
    ("token_ids", "options", "message"),
    [
        ("a text", {}, "not text"),
        ([], {}, "must be integers of"),
        ([1.0, 2.0], {}, "must be integers of"),
        ([1] * 300 + [999], {}, "are from 1 to 999"),
        ([1], {}, "none is left to score"),
        ([1, 2], {"prompt_tokens": 0}, "prompt_tokens must be from 1"),
        ([1, 2], {"prefill_chunk_size": 0}, "at least 1"),
    ],
)
def test_score_refuses_bad_arguments_before_it_reads(token_ids, options, message):
    model = tiny_model()
    cache = lossy_cache(model)
    with pytest.raises((TypeError, ValueError), match=message):
        score(model, token_ids, cache, **options)
    assert cache.get_seq_length() == 0

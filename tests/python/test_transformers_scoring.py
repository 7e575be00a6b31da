"""A forward pass that returns predictions gives those of decoding, so a user's own benchmark sees the format's loss."""

import pytest
import torch
from plug_in_support import assert_same_logits, feed, generate, left_padding, relative_error
from tiny_models import random_tokens, tiny_model

from longfold.transformers import enable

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

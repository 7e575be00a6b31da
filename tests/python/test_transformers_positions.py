"""Cached keys serve only calls that would give them the same positions and the same RoPE."""

import pytest
import torch
from plug_in_support import (
    assert_same_generation,
    assert_same_logits,
    columns_read,
    exact_cache,
    generate,
    left_padding,
    relative_error,
)
from tiny_models import random_tokens, save_checkpoint, tiny_model
from transformers import AutoTokenizer

from longfold.transformers import enable

TOKENS = random_tokens(2, 60)
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def phi3():
    return tiny_model("phi3", original_max_position_embeddings=40, rope_parameters=dict(LONGROPE))


def dynamic_llama():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    return tiny_model(max_position_embeddings=40, rope_parameters=rope)


@pytest.mark.parametrize("padding", [[0, 0], [0, 7]], ids=["plain", "padded"])
def test_forward_passes_across_the_change_of_rope(padding):
    model, mask = phi3(), left_padding(padding, 60)
    cache, positions = exact_cache(model), (mask.cumsum(dim=1) - 1).clamp(min=0)

    def run(start, end, cache=None):
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        return model(TOKENS[:, start:end], **inputs, past_key_values=cache, output_hidden_states=True)

    for start, end, columns in [(0, 39, [39]), (39, 40, [1]), (40, 41, [41, 1]), (41, 45, [4])]:
        with columns_read(model) as read:
            found = run(start, end, cache)
        expected, is_token = run(0, end), mask[:, start:end].bool()
        assert_same_logits(found.logits[is_token], expected.logits[:, start:][is_token])
        assert_same_logits(found.hidden_states[1][is_token], expected.hidden_states[1][:, start:][is_token])
        assert read == columns
        assert any(value is cache for value in found.values())
        assert cache.get_seq_length() == end


@pytest.mark.parametrize("make", [phi3, dynamic_llama])
def test_a_crop_back_to_the_short_rope_live_and_in_a_file(make, tmp_path):
    model, tokens = make(), TOKENS[:1]
    expected, cache, loaded = model(tokens[:, :33]).logits[:, 30:], exact_cache(model), exact_cache(model)
    model(tokens[:, :50], past_key_values=cache)
    cache.crop(-20)
    cache.save(tmp_path / "file")
    loaded.load(tmp_path / "file")
    for each in (cache, loaded):
        assert_same_logits(model(tokens[:, 30:33], past_key_values=each).logits, expected)


def test_a_memory_budget_across_the_change_of_rope():
    model = phi3()
    cache = enable(model, memory_budget="1MB", max_tokens=100, dtype="f32")
    model(TOKENS[:1, :30], past_key_values=cache)
    found = model(TOKENS[:1, 30:], past_key_values=cache, logits_to_keep=1).logits
    assert cache.formats == [("bf16", "bf16")] * 2
    assert relative_error(found, model(TOKENS[:1]).logits[:, -1:]) < 2**-8


def test_embeddings_cannot_be_read_again():
    model = phi3()
    cache = exact_cache(model)
    model(inputs_embeds=model.get_input_embeddings()(TOKENS[:, :30]), past_key_values=cache)
    with pytest.raises(ValueError, match="RoPE changes at 40 tokens"):
        model(TOKENS[:, 30:], past_key_values=cache)
    assert cache.get_seq_length() == 30


@pytest.mark.parametrize(
    ("cached", "given", "columns"), [(1, 1, 30), (2, None, 59), (1, 2, 59), (2, 2, 59)], ids=str
)  # The steps between positions.
def test_generate_compares_positions(cached, given, columns):
    model, positions = tiny_model(), torch.arange(60).expand(2, 60)
    cache, options = exact_cache(model), {"position_ids": positions * given} if given else {}
    model(TOKENS[:, :30], position_ids=positions[:, :30] * cached, past_key_values=cache)
    with columns_read(model) as read:
        assert_same_generation(generate(model, TOKENS, cache, **options), generate(model, TOKENS, **options))
    assert read[0] == columns


def test_a_jump_between_two_passes():
    model = tiny_model()
    cache = exact_cache(model)
    model(TOKENS[:, :30], past_key_values=cache)
    model(TOKENS[:, 30:31], position_ids=torch.tensor([[90]]), past_key_values=cache)
    assert_same_generation(generate(model, TOKENS, cache), generate(model, TOKENS))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_padding_takes_no_positions(architecture):
    model, mask = tiny_model(architecture), left_padding([0, 9], 60)
    cache = exact_cache(model)
    model(TOKENS[:, :30], attention_mask=mask[:, :30], past_key_values=cache)
    with columns_read(model) as read:
        assert_same_generation(generate(model, TOKENS, cache, mask), generate(model, TOKENS, mask=mask))
    assert read[0] == 30


def test_prompts_that_generate_makes_itself(tmp_path):
    model = tiny_model()
    tokenizer = AutoTokenizer.from_pretrained(
        save_checkpoint(model, tmp_path), pad_token="<|end|>", bos_token="<|user|>"
    )
    text = tokenizer("  Healing strips the spaces", return_tensors="pt").input_ids
    for prompt in ({"bos_token_id": 3}, {"inputs": text, "token_healing": True, "tokenizer": tokenizer}):
        cache, options = exact_cache(model), prompt | {"max_new_tokens": 5}
        model(text[:, :15], past_key_values=cache)
        assert model.generate(past_key_values=cache, **options).tolist() == model.generate(**options).tolist()


@pytest.mark.parametrize("kept", [15, 20, 25, 30, 31])
@pytest.mark.parametrize("through_file", [False, True])
def test_a_crop_goes_back_to_the_position_that_followed_its_last_token(kept, through_file, tmp_path):
    model, tokens = tiny_model(), TOKENS[:1]
    positions = torch.cat([torch.arange(20), torch.arange(50, 60), torch.arange(90, 92)])[None]
    cache = exact_cache(model)
    for part in (slice(0, 30), slice(30, 31), slice(31, 32)):
        model(tokens[:, part], position_ids=positions[:, part], past_key_values=cache)
    if through_file:
        cache.save(tmp_path / "file")
        cache.load(tmp_path / "file")
    cache.crop(kept - 32)
    whole = torch.cat([positions[0, :kept], positions[0, kept - 1] + torch.arange(1, 61 - kept)])[None]
    expected = model(tokens, position_ids=whole, attention_mask=torch.ones_like(tokens)).logits[:, kept:]
    assert_same_logits(model(tokens[:, kept:], past_key_values=cache).logits, expected)


def test_jumps_follow_their_row():
    model, positions = tiny_model(), torch.arange(30).repeat(2, 1)
    positions[0, 10:] += 7
    positions[1, 25:] += 40
    cache = exact_cache(model)
    model(TOKENS[:, :30], position_ids=positions, past_key_values=cache)
    cache.batch_select_indices(torch.tensor([1]))
    cache.crop(-10)
    with columns_read(model) as read:
        assert_same_generation(generate(model, TOKENS[1:], cache), generate(model, TOKENS[1:]))
    assert read[0] == 40

"""Every way of calling `generate`, on every architecture, against Transformers' eager attention."""

import copy

import pytest
import torch
from plug_in_support import assert_same_generation, exact_cache, generate, left_padding
from tiny_models import ARCHITECTURES, random_tokens, save_checkpoint, tiny_model
from transformers import AutoTokenizer, pipeline

from longfold.transformers import enable

PROMPT = random_tokens(1, 10)
MODES = {
    "greedy": lambda architecture: {},
    "beams": lambda architecture: {"num_beams": 3},
    "assistant": lambda architecture: {"assistant_model": tiny_model(architecture, seed=1)},
    "lookup": lambda architecture: {"prompt_lookup_num_tokens": 4},
}


@pytest.fixture(scope="class")
def model(architecture):
    """It is shared, since a model's first `enable` takes longer than a generation."""
    return tiny_model(architecture)


@pytest.fixture(scope="class")
def original(architecture):
    """The same model, never enabled."""
    return tiny_model(architecture)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "qwen3-next", "qwen3.5", "qwen3.5-multimodal"], scope="class")
class TestEveryModel:
    @pytest.mark.parametrize("prefill_chunk_size", [None, 16])
    def test_left_padded_batch(self, model, original, prefill_chunk_size):
        prompt, mask = random_tokens(3, 70), left_padding([0, 37, 69], 70)
        expected = generate(original, prompt, mask=mask)
        found = generate(model, prompt, exact_cache(model), mask, prefill_chunk_size=prefill_chunk_size)
        assert_same_generation(found, expected)

    @pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
    def test_beams_and_sampling(self, model, original, options):
        prompt, mask = random_tokens(2, 60), left_padding([5, 0], 60)
        expected = generate(original, prompt, mask=mask, **options)
        assert_same_generation(generate(model, prompt, exact_cache(model), mask, **options), expected)

    @pytest.mark.parametrize("mode", MODES)
    def test_two_turns(self, architecture, model, original, mode):
        """A prompt of few kinds of token gives prompt lookup drafts, most of which are rejected."""
        cache = exact_cache(model)
        options, conversation = MODES[mode](architecture), torch.empty(1, 0, dtype=torch.long)
        for turn in range(2):
            conversation = torch.cat([conversation, random_tokens(1, 40, seed=turn) % 5], dim=1)
            expected = generate(original, conversation, **(options if mode == "beams" else {}))
            assert_same_generation(generate(model, conversation, cache, **options), expected)
            conversation = expected.sequences
            assert cache.get_seq_length() == conversation.shape[1] - (12 if mode == "beams" else 1)

    def test_copies_of_a_cached_prompt(self, model):
        start, cache = random_tokens(1, 50), exact_cache(model)
        generate(model, start, cache, max_new_tokens=1)
        for seed in (1, 2):
            prompt = torch.cat([start, random_tokens(1, 5, seed)], dim=1)
            assert_same_generation(generate(model, prompt, copy.deepcopy(cache)), generate(model, prompt))
        assert cache.get_seq_length() == 50

    def test_pipeline(self, architecture, tmp_path):
        model = tiny_model(architecture)
        tokenizer = AutoTokenizer.from_pretrained(save_checkpoint(model, tmp_path))
        continued = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
        options = {"max_new_tokens": 8, "do_sample": False, "return_tensors": True}
        expected, cache = continued("Once upon a time", **options), exact_cache(model)
        assert continued("Once upon a time", past_key_values=cache, **options) == expected
        assert cache.get_seq_length() == len(expected[0]["generated_token_ids"]) - 1


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3.5"])
def test_drafts_that_are_partly_accepted(architecture):
    model, prompt = tiny_model(architecture), random_tokens(1, 30)
    assistant = copy.deepcopy(model)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    with torch.no_grad():
        assistant.lm_head.weight += 0.04 * torch.randn_like(assistant.lm_head.weight)
    expected, cache = generate(model, prompt, max_new_tokens=40), exact_cache(model)
    crop, crops = cache.crop, []
    cache.crop = lambda count: (crops.append(int(count)), crop(count))
    assert_same_generation(generate(model, prompt, cache, assistant_model=assistant, max_new_tokens=40), expected)
    assert len(set(crops)) > 2


def test_the_returned_beams_of_a_batch_can_each_be_continued():
    model, prompt, mask = tiny_model("gemma2"), random_tokens(2, 30), left_padding([0, 7], 30)
    cache = exact_cache(model)
    answers = generate(model, prompt, cache, mask, num_beams=3, num_return_sequences=2).sequences
    mask = left_padding([0, 0, 7, 7], answers.shape[1])
    assert_same_generation(generate(model, answers, cache, mask), generate(model, answers, mask=mask))


@pytest.mark.parametrize("length", [35, 60])
def test_phi3_keeps_the_cache_when_it_changes_its_rope(length):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
    model = tiny_model("phi3", original_max_position_embeddings=40, rope_parameters=rope)
    prompt = random_tokens(1, length)
    expected, cache = generate(model, prompt), exact_cache(model)
    assert_same_generation(generate(model, prompt, cache), expected)
    assert cache.get_seq_length() == length + 11


@pytest.mark.parametrize(
    ("architecture", "config", "options", "cause"),
    [
        ("llama", {}, {"dtype": "f32"}, "a model on cpu"),
        ("llama", {}, {}, "pass dtype='f32'"),
        ("llama", {}, {"values": "basis-tq4"}, "basis formats"),
        ("llama", {}, {"memory_budget": "1MB"}, "a memory_budget"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "a RoPE that changes"),
    ],
)
def test_what_cuda_graphs_cannot_serve_is_refused(architecture, config, options, cause):
    model = tiny_model(architecture, **config)
    with pytest.raises(ValueError, match=f"cuda_graphs=True does not serve .*{cause}"):
        enable(model, cuda_graphs=True, **options)
    assert "generate" not in vars(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, cache: model.generate_batch([[1, 2]], past_key_values=cache), "continuous batching"),
        (lambda model, cache: generate(model, PROMPT, cache, cache_implementation="paged"), "continuous batching"),
        (lambda model, cache: generate(model, PROMPT, cache, custom_generate=lambda *_, **__: PROMPT), "has ignored"),
        (lambda model, cache: model(PROMPT, past_key_value=cache), "given as past_key_value;"),
        (lambda model, cache: model(PROMPT, past_key_values=cache, sliding_window=8), "sliding_window is 8"),
    ],
)
def test_a_call_that_would_ignore_the_cache_or_a_keyword_is_refused(call, message):
    model = tiny_model()
    cache = exact_cache(model)
    with pytest.raises(ValueError, match=message):
        call(model, cache)
    assert cache.get_seq_length() == 0

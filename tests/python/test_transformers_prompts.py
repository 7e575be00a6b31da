"""Whatever a cache holds, `generate` gives what it would with no cache, and reads only what is new."""

import copy
from typing import Any

import pytest
import torch
from plug_in_support import (
    assert_same_generation,
    assert_same_logits,
    columns_read,
    exact_cache,
    generate,
    left_padding,
)
from tiny_models import IMAGE_TOKEN, random_tokens, tiny_model
from transformers import Blip2Config, Blip2ForConditionalGeneration, LlamaForCausalLM

from longfold.transformers import disable, enable

MULTIMODAL = "qwen3.5-multimodal"


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def first_read_of_a_right_generation(model, tokens, cache, mask=None, cold=None, **options):
    """`cold` are the options of the run without a cache, if they differ."""
    options["max_new_tokens"] = 3
    with columns_read(model) as read:
        found = generate(model, tokens, cache, mask, **options)
    assert_same_generation(found, generate(model, tokens, None, mask, **options | (cold or {})))
    return read[0]


@pytest.mark.parametrize("architecture", ["llama", "gemma3-multimodal", "qwen3.5", MULTIMODAL])
@pytest.mark.parametrize(("rows", "length"), [(1, 10), (1, 40), (3, 40)])
def test_an_unrelated_prompt(architecture, rows, length):
    model = tiny_model(architecture)
    cache = exact_cache(model)
    generate(model, random_tokens(2, 30), cache, max_new_tokens=1)
    assert first_read_of_a_right_generation(model, random_tokens(rows, length, seed=1), cache) == length


@pytest.mark.parametrize("enables_the_decoder", [False, True])
def test_a_generate_that_cannot_compare_prompts_refuses_a_filled_cache(enables_the_decoder: bool) -> None:
    model = tiny_model()
    from_before = model.generate
    cache = exact_cache(model.model if enables_the_decoder else model)
    from_before(random_tokens(1, 30), cache=cache, max_new_tokens=1)
    with pytest.raises(ValueError, match="cannot compare its prompt"):
        from_before(random_tokens(1, 40, seed=1), cache=cache, max_new_tokens=1)
    assert cache.get_seq_length() == 30


def test_a_generate_of_the_models_own_keeps_its_arguments_and_takes_any_prompt() -> None:
    class OfBytes(LlamaForCausalLM):
        def generate(self, inputs: bytes, count: int, **options: Any) -> Any:  # type: ignore[override]
            return super().generate(torch.tensor([list(inputs)]), max_new_tokens=count, **options).tolist()

    model = tiny_model()
    model.__class__, text = OfBytes, b"Another and longer text."
    expected, cache = model.generate(text, 5), exact_cache(model)
    model.generate(b"A text.", 2, cache=cache)
    assert model.generate(text, 5, cache=cache) == model.generate(text, 5) == expected


@pytest.mark.parametrize("default", [False, True])
def test_a_model_that_hands_its_calls_to_a_language_model(default: bool) -> None:
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    small_parts = {"vision_config": small | {"image_size": 8, "patch_size": 4}, "qformer_config": small}
    text_config = tiny_model().config.to_dict()
    config = Blip2Config(**small_parts, text_config=text_config, num_query_tokens=4, image_token_index=IMAGE_TOKEN)
    model = Blip2ForConditionalGeneration(config).eval()
    for weight in model.parameters():
        weight.normal_(std=0.3)
    first, second = torch.randn(2, 1, 3, 8, 8)
    prompt = torch.cat([torch.full((1, 4), IMAGE_TOKEN), random_tokens(1, 20) % IMAGE_TOKEN], dim=1)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(second, prompt, **options)
    cache = enable(model, dtype="f32", device="cpu", default=default)
    given = {} if default else {"cache": cache}
    model.generate(first, prompt, **options, **given)
    for reused in (0, 23):
        assert_same_generation(model.generate(pixel_values=second, input_ids=prompt, **options, **given), expected)
        assert cache.reused_tokens == reused
    disable(model)
    assert "generate" not in vars(model.language_model)


@pytest.mark.parametrize(("architecture", "read"), [("llama", 1), ("qwen3.5", 8)])
def test_the_same_prompt_again(architecture, read):
    model, prompt = tiny_model(architecture), random_tokens(1, 30)
    cache = exact_cache(model)
    generate(model, prompt, cache, do_sample=True, num_return_sequences=2)
    assert first_read_of_a_right_generation(model, prompt, cache) == read


@pytest.mark.parametrize(("options", "read"), [({}, 25), ({"prefill_chunk_size": 8}, 8), ({"num_beams": 2}, 25)])
def test_an_edited_prompt(options, read):
    model, prompt, mask = tiny_model(), random_tokens(2, 50), left_padding([0, 9], 50)
    cache = exact_cache(model)
    generate(model, prompt[:, :40], cache, mask[:, :40], max_new_tokens=1)
    cache.batch_repeat_interleave(options.get("num_beams", 1))
    prompt[1, [3, 25]] ^= 1  # The first is padding.
    assert first_read_of_a_right_generation(model, prompt, cache, mask, **options) == read


def test_the_same_tokens_under_another_mask():
    model, prompt = tiny_model(), random_tokens(2, 40)
    cache = exact_cache(model)
    generate(model, prompt[:, :30], cache, left_padding([0, 9], 30))
    assert first_read_of_a_right_generation(model, prompt, cache, left_padding([0, 5], 40)) == 35


def test_an_edit_that_a_window_cannot_go_back_to():
    model, prompt = tiny_model("mistral"), random_tokens(1, 400)
    cache = enable(model, dtype="f32", keys="f16", values="f16")
    generate(model, prompt, cache, max_new_tokens=1)
    with columns_read(model) as read:
        generate(model, prompt[:, :50], cache, max_new_tokens=1)
    assert read == [50]


def test_keys_of_phi3s_long_rope_do_not_serve_a_short_prompt():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
    model, prompt = tiny_model("phi3", original_max_position_embeddings=40, rope_parameters=rope), random_tokens(1, 50)
    cache = exact_cache(model)
    generate(model, prompt, cache, max_new_tokens=1)
    assert first_read_of_a_right_generation(model, prompt[:, :20], cache) == 20


def test_gpt2s_token_types():
    model, prompt = tiny_model("gpt2"), random_tokens(1, 30)
    cache = exact_cache(model)
    for kind in (1, 2):
        types = torch.full((1, 20 + kind), kind)
        assert first_read_of_a_right_generation(model, prompt[:, : 20 + kind], cache, token_type_ids=types) == 20 + kind


def test_a_call_that_is_refused_keeps_what_its_prompt_would_replace():
    model, prompt = tiny_model(), random_tokens(1, 40)
    cache = exact_cache(model)
    model(prompt[:, :30], past_key_values=cache)
    for options in ({"no_such_option": 1}, {"output_attentions": True}):
        with pytest.raises(ValueError, match=next(iter(options))):
            generate(model, prompt ^ 1, cache, **options)
    assert first_read_of_a_right_generation(model, prompt, cache) == 10


def test_a_prompt_under_a_longer_mask_is_all_new():
    model, prompt = tiny_model(), random_tokens(1, 50)
    cache = exact_cache(model)
    model(prompt[:, :40], past_key_values=cache)
    only_new = generate(model, prompt[:, 40:], cache, torch.ones_like(prompt))
    assert_same_logits(torch.stack(only_new.logits), torch.stack(generate(model, prompt).logits))


@pytest.mark.parametrize(("architecture", "read_after_edit"), [("llama", 33), (MULTIMODAL, 40)])
def test_embeddings(architecture, read_after_edit, tmp_path):
    model, prompt = tiny_model(architecture), random_tokens(1, 40) % IMAGE_TOKEN
    embeddings, mask = model.get_input_embeddings()(prompt), torch.ones_like(prompt)
    of_embeddings, of_ids, loaded = (exact_cache(model) for _ in range(3))
    model(inputs_embeds=embeddings[:, :30], past_key_values=of_embeddings)
    model(prompt[:, :30], past_key_values=of_ids)
    of_embeddings.save(tmp_path / "file")
    loaded.load(tmp_path / "file")
    edited = embeddings.clone()
    edited[0, 7, 5] += 1
    for cache in (of_embeddings, of_ids, loaded):
        reads = [
            first_read_of_a_right_generation(model, tokens, copy.deepcopy(cache), mask, inputs_embeds=given)
            for tokens, given in [(prompt, None), (None, embeddings), (None, edited)]
        ]
        assert reads == [10, 10, read_after_edit]


@pytest.mark.parametrize("architecture", ["llama", MULTIMODAL])
@pytest.mark.parametrize("kept", [[0], [0, 1], [1], [2, 1, 1]], ids=str)
def test_positions_follow_their_rows(architecture, kept):
    model, mask = tiny_model(architecture), left_padding([0, 30, 0], 48)
    original, cache = copy.deepcopy(model), exact_cache(model)
    so_far = generate(model, random_tokens(3, 40), cache, mask[:, :40], max_new_tokens=3).sequences
    generate(model, random_tokens(2, 9), max_new_tokens=1)  # The model's latest call is another one.
    cache.batch_select_indices(torch.tensor(kept))
    tokens, mask = torch.cat([so_far, random_tokens(3, 5, seed=1)], dim=1)[kept], mask[kept]
    expected = generate(original, tokens, None, mask, max_new_tokens=1).logits[0]
    found = model(tokens[:, 42:], attention_mask=mask, past_key_values=copy.deepcopy(cache)).logits[:, -1]
    assert_same_logits(found, expected)
    assert first_read_of_a_right_generation(model, tokens, cache, mask) == 6


def test_generate_goes_on_from_the_positions_of_a_padded_forward_pass():
    model, prompt, mask = tiny_model(), random_tokens(2, 40), left_padding([0, 20], 40)
    cache = exact_cache(model)
    model(prompt[:, :30], attention_mask=mask[:, :30], past_key_values=cache)
    assert first_read_of_a_right_generation(model, prompt, cache, mask) == 10


class TestPictures:
    """Row 0 has pictures at columns 4 and 34, and row 1 has one at column 36."""

    PIXELS = torch.randn(3, 64, 24, generator=torch.Generator().manual_seed(0))
    TOKENS = random_tokens(2, 60) % IMAGE_TOKEN
    TOKENS[0, 4:20] = TOKENS[0, 34:50] = TOKENS[1, 36:52] = IMAGE_TOKEN

    def given(self, tokens, pictures):
        options = {"mm_token_type_ids": (tokens == IMAGE_TOKEN).int()}
        if pictures:
            grids = torch.tensor([[1, 8, 8]] * len(pictures))
            options |= {"pixel_values": self.PIXELS[pictures].flatten(0, 1), "image_grid_thw": grids}
        return options

    def cache_of_30_columns(self, model, rows=2):
        cache, start = exact_cache(model), self.TOKENS[:rows, :30]
        generate(model, start, cache, max_new_tokens=1, **self.given(start, [0]))
        return cache

    @pytest.mark.parametrize(
        ("pictures", "all_pictures", "options", "read"),
        [
            ([0, 1, 2], [0, 1, 2], {}, 30),
            ([1, 2], [0, 1, 2], {}, 30),
            ([0, 1, 2], [0, 1, 2], {"num_beams": 2}, 30),
            ([0, 1, 2], [0, 1, 2], {"prefill_chunk_size": 7}, 7),
            ([2, 1, 2], [2, 1, 2], {}, 60),
        ],
    )
    def test_a_second_turn(self, pictures, all_pictures, options, read):
        model = tiny_model(MULTIMODAL)
        cache, cold = self.cache_of_30_columns(model), self.given(self.TOKENS, all_pictures)
        options = options | self.given(self.TOKENS, pictures)
        assert first_read_of_a_right_generation(model, self.TOKENS, cache, cold=cold, **options) == read

    def test_forward_passes_with_rows_that_are_picked_and_saved(self, tmp_path):
        model, (start, rest) = tiny_model(MULTIMODAL), self.TOKENS.chunk(2, dim=1)
        expected = model(self.TOKENS, **self.given(self.TOKENS, [0, 1, 2])).logits[:, 30:]
        cache = exact_cache(model)
        model(start, past_key_values=cache, **self.given(start, [0]))
        for row in (0, 1):
            picked, loaded = copy.deepcopy(cache), exact_cache(model)
            picked.batch_select_indices(torch.tensor([row]))
            picked.save(tmp_path / "file")
            loaded.load(tmp_path / "file")
            found = model(rest[[row]], past_key_values=loaded, **self.given(rest[[row]], [row + 1])).logits
            assert_same_logits(found, expected[[row]])
        options = self.given(self.TOKENS, [0, 1, 2])
        assert first_read_of_a_right_generation(model, self.TOKENS, cache, **options) == 30

    def test_another_vision_model(self):
        model = tiny_model(MULTIMODAL)
        cache = self.cache_of_30_columns(model)
        model.model.visual.patch_embed.proj.weight.neg_()
        assert first_read_of_a_right_generation(model, self.TOKENS, cache, **self.given(self.TOKENS, [0, 1, 2])) == 60

    def test_a_picture_that_must_be_read_again_cannot_be_left_out(self):
        model, tokens = tiny_model(MULTIMODAL), self.TOKENS[:1, :33].clone()
        cache = self.cache_of_30_columns(model, rows=1)
        tokens[0, 21] ^= 1
        with pytest.raises(ValueError, match="pictures must be read again"):
            generate(model, tokens, cache, **self.given(tokens, []))
        assert cache.get_seq_length() == 30

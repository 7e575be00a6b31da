"""`generate` reads only what a cache does not share with its prompt, whatever the padding, and also by default."""

import copy
import pickle
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from architecture_sweep import small_model
from plug_in_support import (
    assert_same_generation,
    assert_same_logits,
    columns_read,
    exact_cache,
    generate,
    relative_error,
)
from tiny_models import random_tokens, save_checkpoint, tiny_model
from transformers import AutoTokenizer, DynamicCache, GenerationConfig, pipeline

from longfold.transformers import disable, enable
from longfold.transformers._batch import CHECKPOINT_GAP

TEXT = random_tokens(3, 400) % 250 + 1
EXACT = {"dtype": "f32", "hot_tokens": 1024, "device": "cpu"}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def model_of(architecture):
    return (
        tiny_model(architecture)
        if architecture in ("llama", "gpt2", "mistral", "qwen3.5")
        else small_model(architecture)
    )


def reused_by_a_right_generation(model, prompt, cache, mask=None):
    with columns_read(model) as read:
        found = generate(model, prompt, cache, mask, max_new_tokens=3)
    assert_same_generation(found, generate(model, prompt, None, mask, max_new_tokens=3))
    assert read[0] == prompt.shape[1] - cache.reused_tokens
    return cache.reused_tokens


@pytest.mark.parametrize("architecture", ["qwen3.5", "granitemoehybrid", "lfm2"])
def test_a_recurrent_state_goes_back_to_a_checkpoint(architecture):
    model = model_of(architecture)
    cache, document = exact_cache(model), TEXT[:1, :40]
    model(document, past_key_values=cache)
    first, second = (torch.cat([document, TEXT[[row], :30]], dim=1) for row in (1, 2))
    retokenized = torch.cat([second, TEXT[:1, :9]], dim=1)
    reused = [reused_by_a_right_generation(model, x, cache) for x in (first, first, second, retokenized, document)]
    assert reused == [40, 70 - CHECKPOINT_GAP, 40, 70 - CHECKPOINT_GAP, 0]


def test_a_window_goes_back_to_the_prompt_after_a_long_answer():
    model, prompt = tiny_model("mistral", num_hidden_layers=1), TEXT[:1, :200]
    cache = enable(model, dtype="f32", hot_tokens=64, device="cpu")
    generate(model, prompt, cache, max_new_tokens=1)
    model(TEXT[1:2, :300], past_key_values=cache)
    assert reused_by_a_right_generation(model, prompt, cache) == 200 - CHECKPOINT_GAP


def test_a_state_that_goes_on_only_token_by_token():
    model = small_model("jamba")
    cache = exact_cache(model)
    reused = [reused_by_a_right_generation(model, TEXT[:1, :length], cache) for length in (100, 160)]
    assert reused == [0, 0]  # One pass over it all is faster than 68 steps.
    expected = generate(model, TEXT[:1, :160], max_new_tokens=3)
    assert_same_generation(generate(model, TEXT[:1, :160], cache, max_new_tokens=3), expected)
    assert cache.reused_tokens == 160 - CHECKPOINT_GAP


def test_one_cached_document_serves_rows_with_other_padding():
    model = tiny_model("gpt2")
    cache, prompt, mask = exact_cache(model), torch.zeros(2, 49, dtype=torch.long), torch.ones(2, 49, dtype=torch.long)
    model(TEXT[:1, :40], past_key_values=cache)
    prompt[0], prompt[1, 5:], mask[1, :5] = TEXT[0, :49], torch.cat([TEXT[0, :40], TEXT[1, :4]]), 0
    assert reused_by_a_right_generation(model, prompt, cache, mask) == 40
    assert reused_by_a_right_generation(model, prompt[1:, 5:], cache) == 43


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "qwen3.5", "falcon_h1", "gemma4_text", "llama4_text"])
class TestPaddingAnywhere:
    """After 40 cached tokens come questions of 9 and 4, the second with padding before, within or after it."""

    @pytest.fixture(params=[[5, 6, 7, 8], [0, 2, 3, 8], [0, 1, 2, 3]], ids=["before", "within", "after"])
    def mask(self, request):
        mask = torch.ones(2, 49, dtype=torch.long)
        mask[1, 40:] = torch.zeros(9).index_fill(0, torch.tensor(request.param), 1)
        return mask

    def test_forward_passes_and_generate_give_separate_runs(self, architecture, mask, tmp_path):
        model, tokens = model_of(architecture), torch.cat([TEXT[:1, :40].expand(2, -1), TEXT[1:, :9]], dim=1)
        alone = [generate(model, row[own == 1][None], max_new_tokens=2) for row, own in zip(tokens, mask, strict=True)]
        cache = exact_cache(model)
        model(tokens[:1, :40], past_key_values=cache)
        found = generate(model, tokens, generating := copy.deepcopy(cache), mask, max_new_tokens=2)
        assert_same_logits(torch.stack(found.logits), torch.cat([torch.stack(each.logits) for each in alone], dim=1))
        assert generating.reused_tokens == 40

        cache.batch_repeat_interleave(2)
        logits = model(tokens[:, 40:], attention_mask=mask, past_key_values=cache).logits
        assert_same_logits(logits[1, mask[1, 40:] == 1], model(tokens[1:, mask[1] == 1]).logits[0, 40:])
        cache.batch_select_indices(torch.tensor([1]))
        cache.save(tmp_path / "file")
        cache.load(tmp_path / "file")
        longer = torch.nn.functional.pad(mask[1:], (0, 1), value=1)
        step = model(alone[1].sequences[:, 44:45], attention_mask=longer, past_key_values=cache)
        assert_same_logits(step.logits[:, 0], alone[1].logits[1])


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_right_padding_for_scoring(architecture):
    model, mask = model_of(architecture), (torch.arange(210) < torch.tensor([[210], [150]])).long()
    labels, options = TEXT[:2, :210].masked_fill(mask == 0, -100), {"hot_tokens": 0, "dtype": "f32"}
    found = model(TEXT[:2, :210], attention_mask=mask, labels=labels, past_key_values=enable(model, "int8", **options))
    alone = model(TEXT[1:2, :150], past_key_values=enable(model, "int8", **options)).logits
    torch.testing.assert_close(found.logits[1:, :150], alone, rtol=0, atol=0.01)
    assert found.loss.item() == pytest.approx(
        model(TEXT[:2, :210], attention_mask=mask, labels=labels).loss.item(), rel=0.01
    )


def test_use_cache_false_in_a_checkpoint():
    model = tiny_model(use_cache=False)
    assert model.generation_config.use_cache is False
    cache = exact_cache(model)
    assert model(TEXT[:1, :20], past_key_values=cache).cache is cache
    assert_same_generation(generate(model, TEXT[:1, :30], cache), generate(model, TEXT[:1, :30]))
    config = copy.deepcopy(model.generation_config)
    config.update(max_new_tokens=2)
    model.generate(TEXT[:1, :35], config, past_key_values=cache)
    assert (cache.reused_tokens, cache.get_seq_length(), config.use_cache) == (30, 36, False)


class TestDefault:
    def test_a_pipeline_over_a_list(self, tmp_path):
        model, texts = tiny_model(), ["Once upon a time", "Once upon a hill", "Twice"]
        tokenizer = AutoTokenizer.from_pretrained(save_checkpoint(model, tmp_path))
        continued = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
        options = {"max_new_tokens": 4, "do_sample": False, "return_tensors": True}
        expected, cache = continued(texts, **options), enable(model, default=True, **EXACT)
        with columns_read(model) as read:
            assert continued(texts, **options) == expected
        assert (read[::4], cache.get_seq_length()) == ([16, 4, 5], 8)

    def test_calls_that_ask_for_something_else_stay_as_they_are(self):
        model, prompt = tiny_model(), TEXT[:1, :20]
        unused, expected = enable(model, **EXACT), generate(model, prompt)
        assert isinstance(expected.cache, DynamicCache)
        cache = enable(model, default=True, **EXACT)
        for options in ({"use_cache": False}, {"cache_implementation": "static"}, {"output_attentions": True}):
            assert_same_generation(generate(model, prompt, **options), expected)
        assert_same_generation(generate(model, prompt, DynamicCache()), expected)
        model.generate(prompt, GenerationConfig(max_new_tokens=2, cache_implementation="static"))
        assert model.generate(prompt, custom_generate=lambda _, input_ids, **__: input_ids, max_length=30).equal(prompt)
        model(prompt)
        disable(model)
        generate(model, prompt)
        assert unused.get_seq_length() == cache.get_seq_length() == 0

    def test_the_caller_never_has_to_reset_it(self):
        model, prompt = tiny_model(), TEXT[:1, :20]
        cache = enable(model, default=True, **EXACT)
        assert generate(model, prompt).cache.get_seq_length() == cache.get_seq_length() == 31
        model.model.layers[0].self_attn.v_proj.weight.mul_(2)
        assert_same_generation(generate(model, prompt), generate(model, prompt, DynamicCache()))
        assert (cache.reused_tokens, cache.get_seq_length()) == (0, 31)

    @pytest.mark.parametrize("options", [EXACT, {"memory_budget": "4MB", "max_tokens": 40, "dtype": "f32"}], ids=str)
    def test_a_later_call_leaves_a_returned_cache_alone(self, options):
        model = tiny_model()
        enable(model, default=True, **options)
        first, *_ = [generate(model, TEXT[row, None, :20]) for row in (0, 1, 1)]
        found = model(first.sequences[:, -1:], past_key_values=first.cache).logits
        assert relative_error(found, model(first.sequences).logits[:, -1:]) < 0.01

    @pytest.mark.parametrize("circumstance", ["hook", "patch", "class patch", "dropout", "autocast", "type"])
    def test_keys_from_other_circumstances_are_not_reused(self, circumstance):
        model, prompt = tiny_model("gpt2", attn_pdrop=0.0), TEXT[:1, :20]
        cache = enable(model, default=True, **EXACT)
        with ExitStack() as meanwhile:
            if circumstance == "hook":
                meanwhile.enter_context(model.transformer.h[0].mlp.register_forward_hook(lambda _, __, x: -x))
            if circumstance.endswith("patch"):
                mlp = model.transformer.h[0].mlp
                owner = mlp if circumstance == "patch" else type(mlp)
                meanwhile.enter_context(mock.patch.object(owner, "forward", lambda *inputs: -inputs[-1]))
            meanwhile.enter_context(torch.autocast("cpu", enabled=circumstance == "autocast"))
            model.train(circumstance == "dropout").to(torch.bfloat16 if circumstance == "type" else torch.float32)
            generate(model, prompt)
        assert cache.get_seq_length() == 31
        expected = generate(model.eval().float(), prompt, DynamicCache())
        for reused in (0, 19):
            assert_same_generation(generate(model, prompt), expected)
            assert cache.reused_tokens == reused

    def test_attention_dropout_keeps_transformers_own_way(self):
        model = tiny_model("gpt2").train()
        expected = generate(model, TEXT[:1, :20])
        enable(model, default=True, **EXACT)
        assert_same_generation(generate(model, TEXT[:1, :20]), expected)

    def test_hidden_states_cover_the_whole_prompt(self):
        model = tiny_model()
        expected = generate(model, TEXT[:1, :20], output_hidden_states=True).hidden_states[0]
        enable(model, default=True, **EXACT)
        for _ in range(2):
            assert_same_logits(generate(model, TEXT[:1, :20], output_hidden_states=True).hidden_states[0], expected)

    def test_a_memory_budget_is_shared_out_anew_for_beams(self):
        model, prompt = tiny_model(), TEXT[:1, :20]
        expected = model.generate(prompt, max_new_tokens=3, num_beams=2)
        enable(model, default=True, memory_budget="4MB", max_tokens=40)
        model.generate(prompt, max_new_tokens=3)
        assert model.generate(prompt, max_new_tokens=3, num_beams=2).tolist() == expected.tolist()

    def test_calls_within_a_call_an_assistant_and_copies_of_the_model(self):
        model, assistant, prompt = tiny_model(), tiny_model(seed=1), TEXT[:1, :20]
        expected, inner = generate(model, prompt, max_new_tokens=3), []
        cache, _ = (enable(each, default=True, **EXACT) for each in (model, assistant))

        def generate_meanwhile(so_far, scores):
            inner.append(generate(model, TEXT[1:2, :9], max_new_tokens=1))
            return scores

        for options in ({"logits_processor": [generate_meanwhile]}, {"assistant_model": assistant}):
            assert_same_generation(generate(model, prompt, max_new_tokens=3, **options), expected)
        assert {type(each.cache) for each in inner} == {type(cache)}
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            found = generate(twin, prompt, max_new_tokens=3)
            assert_same_generation(found, expected)
            assert found.cache is not cache
            assert found.cache.reused_tokens == 0

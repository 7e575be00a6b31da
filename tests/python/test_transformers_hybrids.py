"""The plug-in on models with linear-attention layers, against Transformers' own code, on small random models."""

import copy
import json
import pickle
import runpy
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
from plug_in_support import (
    assert_same_generation,
    assert_same_logits,
    exact_cache,
    feed,
    generate,
    left_padding,
    relative_error,
)
from tiny_models import HYBRIDS, IMAGE_TOKEN, random_tokens, save_checkpoint, tiny_model

from longfold import _core
from longfold.cli import main
from longfold.transformers import disable, enable
from longfold.transformers._batch import CHECKPOINT_GAP


@pytest.fixture
def kernel_calls(monkeypatch):
    """The direction and the named device of each call that reaches the native delta rule, but for `enable`'s own."""
    calls = []

    def record(direction, kernel, arrays, options):
        if not any(frame.name == "admit" for frame in traceback.extract_stack()):
            calls.append((direction, options[-1] and options[-1].info.backend))
        return kernel(arrays, options)

    for direction, name in [("forward", "gated_delta_rule"), ("backward", "gated_delta_rule_backward")]:
        monkeypatch.setattr(_core, name, partial(record, direction, getattr(_core, name)))
    return calls


def logits_and_gradients(model, tokens, mask=None, **options):
    model.zero_grad()
    labels = tokens if mask is None else tokens.masked_fill(mask == 0, -100)
    outputs = model.train()(tokens, attention_mask=mask, labels=labels, **options)
    outputs.loss.backward()
    return outputs.logits, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_same_training(found, expected):
    assert_same_logits(found[0], expected[0])
    assert found[1].keys() == expected[1].keys()
    for name, gradient in expected[1].items():
        assert relative_error(found[1][name], gradient) < 1e-4, name


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_training_gives_the_same_logits_and_gradients(architecture, kernel_calls):
    model, tokens = tiny_model(architecture), random_tokens(2, 70)
    mask = left_padding([0, 9], 70).flip(1)  # Training pads on the right.
    expected = logits_and_gradients(model, tokens, mask)
    enable(model)
    assert_same_training(logits_and_gradients(model, tokens, mask), expected)
    assert kernel_calls == 2 * [("forward", None)] + 2 * [("backward", None)]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_training_with_gradient_checkpointing(kernel_calls):
    model, tokens = tiny_model("qwen3.5"), random_tokens(1, 70)
    expected = logits_and_gradients(model, tokens)
    enable(model)
    model.gradient_checkpointing_enable()
    assert_same_training(logits_and_gradients(model, tokens, use_cache=False), expected)
    assert kernel_calls.count(("forward", None)) == 4


def test_training_under_autocast_is_as_close_to_float32_as_without_longfold():
    model, tokens = tiny_model("qwen3.5"), random_tokens(1, 70)

    def gradients(autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return torch.cat([x.flatten() for x in logits_and_gradients(model, tokens)[1].values()])

    true, own = gradients(False), gradients(True)
    enable(model)
    assert relative_error(gradients(True), true) < 1.2 * relative_error(own, true)


def test_the_training_example_follows_transformers(monkeypatch, capsys, kernel_calls):
    example = Path(__file__).parents[2] / "examples" / "train_hybrid.py"
    monkeypatch.setattr(sys, "argv", [example.name, "--steps", "4", "--batch", "1", "--tokens", "70"])
    runpy.run_path(str(example), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    theirs, ours = zip(*((float(row[1]), float(row[2])) for row in rows if row and row[0].isdigit()), strict=True)
    assert len(ours) == 4
    assert ours == pytest.approx(theirs, abs=2e-4)
    assert ours[-1] < ours[0]
    assert kernel_calls.count(("backward", None)) == 4 * 3


class TestGeneration:
    @pytest.fixture(autouse=True)
    def _without_gradients(self):
        with torch.no_grad():
            yield

    @pytest.mark.parametrize("architecture", HYBRIDS)
    def test_padded_beams_then_another_turn(self, architecture, kernel_calls):
        model, prompt, mask = tiny_model(architecture), random_tokens(2, 70), left_padding([0, 37], 70)
        original, beams = copy.deepcopy(model), {"num_beams": 2, "max_new_tokens": 5}
        cache = exact_cache(model)
        assert_same_generation(
            generate(model, prompt, cache, mask, **beams), generate(original, prompt, None, mask, **beams)
        )
        assert len(kernel_calls) == 2 * (5 + CHECKPOINT_GAP)

        cache.reset()
        assert cache.nbytes == cache.get_seq_length() == 0
        first_turn = generate(model, prompt, cache, mask, max_new_tokens=3).sequences
        prompt, mask = torch.cat([first_turn, random_tokens(2, 7, seed=1)], dim=1), left_padding([0, 37], 80)
        expected = generate(original, prompt, None, mask, max_new_tokens=3)
        assert_same_generation(generate(model, prompt, cache, mask, max_new_tokens=3), expected)

    @pytest.mark.parametrize("chunk", [1, 3])
    def test_padding_across_chunks(self, chunk):
        model, prompt, mask = tiny_model("qwen3.5"), random_tokens(3, 8), left_padding([0, 4, 7], 8)
        expected = generate(model, prompt, mask=mask)
        assert_same_generation(generate(model, prompt, exact_cache(model), mask, prefill_chunk_size=chunk), expected)

    def test_an_image_then_another_turn(self, tmp_path):
        model, prompt = tiny_model("qwen3.5-multimodal"), random_tokens(1, 30) % IMAGE_TOKEN
        prompt[0, 4:20] = IMAGE_TOKEN
        image = {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 8, 8]])}

        def turn(model, tokens, cache=None, **image):
            types = (torch.arange(tokens.shape[1]) < 20) & (tokens == IMAGE_TOKEN)
            return generate(model, tokens, cache, mm_token_type_ids=types.int(), suppress_tokens=[IMAGE_TOKEN], **image)

        original, cache = copy.deepcopy(model), exact_cache(model)
        first = turn(model, prompt, cache, **image)
        assert_same_generation(first, turn(original, prompt, **image))
        conversation = torch.cat([first.sequences, prompt[:, 20:]], dim=1)
        cache.save(tmp_path / "file")
        expected, elsewhere = turn(original, conversation, **image), tiny_model("qwen3.5-multimodal")
        assert_same_generation(turn(model, conversation, cache), expected)
        loaded = exact_cache(elsewhere)
        loaded.load(tmp_path / "file")
        assert_same_generation(turn(elsewhere, conversation, loaded), expected)

    def test_transformers_own_cache_runs_on_the_kernels_with_drafts(self, kernel_calls):
        model, prompt = tiny_model("qwen3.5"), random_tokens(1, 10).repeat(1, 2)
        expected = generate(model, prompt)
        enable(model)
        assert_same_generation(generate(model, prompt), expected)
        assert len(kernel_calls) == 2 * 12
        assert_same_generation(generate(model, prompt, prompt_lookup_num_tokens=3), expected)

    def test_each_linear_layer_runs_on_its_device(self, kernel_calls):
        model, tokens = tiny_model("qwen3.5"), random_tokens(1, 20)
        expected = model(tokens).logits
        assert_same_logits(feed(model, exact_cache(model, ["webgpu", "cpu", "cpu"]), tokens, [19, 1]), expected)
        assert kernel_calls == 2 * [("forward", "webgpu"), ("forward", "cpu")]

    def test_full_attention_is_compressed_and_the_states_are_counted(self):
        model, tokens = tiny_model("qwen3.5"), random_tokens(1, 203)
        expected = model(tokens).logits[:, 200:]
        caches = {name: enable(model, name, hot_tokens=0) for name in ("int8", "tq2")}
        errors = [relative_error(feed(model, x, tokens, [200, 1, 2])[:, 200:], expected) for x in caches.values()]
        assert errors[0] < min(0.03, errors[1] / 4)
        states = 2 * 4 * (4 * 16 * 24 + (2 * 2 * 16 + 4 * 24) * 4)
        assert caches["tq2"].nbytes == caches["tq2"]._batch.pages.nbytes + states < caches["int8"].nbytes

    def test_a_bfloat16_model_is_as_close_to_float32_as_with_its_own_code(self):
        model, tokens = tiny_model("qwen3.5"), random_tokens(1, 100)
        true = model(tokens).logits
        own = model.bfloat16()(tokens).logits
        found = feed(model, enable(model, "bf16"), tokens, [90, 1, 9])
        assert relative_error(found, true) < 1.2 * relative_error(own, true)

    def test_a_copied_cache_and_a_widened_one_have_their_own_states(self):
        model, prompt, continuations = tiny_model("qwen3.5"), random_tokens(1, 20), random_tokens(2, 3, seed=1)
        expected = model(torch.cat([prompt.expand(2, -1), continuations], dim=1)).logits[:, 20:]
        cache = exact_cache(model)
        model(prompt, past_key_values=cache)
        duplicate = copy.deepcopy(cache)
        assert_same_logits(feed(model, cache, continuations[:1], 1), expected[:1])
        duplicate.batch_repeat_interleave(2)
        assert_same_logits(feed(model, duplicate, continuations, 1), expected)

    @pytest.mark.parametrize(("cached", "new"), [(0, 9), (20, 1), (20, 9)])
    def test_a_forward_that_fails_midway_leaves_no_trace(self, cached, new):
        model, tokens = tiny_model("qwen3.5"), random_tokens(2, cached + 5)
        cache = exact_cache(model)
        if cached:
            model(tokens[:, :cached], past_key_values=cache)

        def fail(*_):
            raise KeyboardInterrupt

        with model.model.layers[2].register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
            model(random_tokens(2, new, seed=1), past_key_values=cache)
        assert_same_logits(model(tokens[:, cached:], past_key_values=cache).logits, model(tokens).logits[:, cached:])

    @pytest.mark.parametrize("architecture", ["qwen3-next", "qwen3.5-multimodal"])
    def test_what_cannot_be_served_is_refused_and_changes_nothing(self, architecture):
        model, tokens = tiny_model(architecture), random_tokens(1, 30)
        sibling, cache = copy.deepcopy(model), exact_cache(model)
        generate(model, tokens[:, :29], cache, max_new_tokens=1)
        with pytest.raises(ValueError, match="recurrent state cannot be cropped"):
            cache.crop(-1)
        with pytest.raises(ValueError, match="allow_neg_eigval"):
            model(tokens, allow_neg_eigval=True)
        with pytest.raises(ValueError, match=r"longfold\.transformers\.enable"):
            sibling(tokens[:, :1], past_key_values=cache)
        with pytest.raises(ValueError, match="packed sequences"):
            model(tokens, cu_seq_lens_q=torch.tensor([0, 10, 30]), past_key_values=cache)
        assert_same_logits(model(tokens[:, 29:], past_key_values=cache).logits, sibling(tokens).logits[:, 29:])


def test_only_the_given_model_changes_and_disable_restores_it(kernel_calls):
    model, tokens = tiny_model("qwen3.5"), random_tokens(1, 10)
    expected = model(tokens).logits
    layer = type(model.model.layers[0].linear_attn)

    def namespaces():
        return [dict(vars(x)) for x in (sys.modules[layer.__module__], layer, *model.modules())]

    before = namespaces()
    enable(model)
    enable(model)
    assert namespaces()[:2] == before[:2]
    assert torch.equal(tiny_model("qwen3.5")(tokens).logits, expected)
    disable(model)
    assert namespaces() == before
    assert torch.equal(model(tokens).logits, expected)
    assert kernel_calls == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_enabled_model_runs_the_kernels_on_its_own_weights(duplicate, kernel_calls):
    model, tokens = tiny_model("qwen3.5"), random_tokens(1, 20)
    expected = model(tokens).logits
    enable(model)
    twin = duplicate(model)
    disable(model)
    torch.nn.init.zeros_(model.model.layers[0].linear_attn.out_proj.weight)
    assert_same_logits(twin(tokens).logits, expected)
    assert len(kernel_calls) == 2


def test_enable_refuses_by_name_and_changes_nothing():
    for model, message in [
        (tiny_model("qwen3.5", linear_key_head_dim=264), "256"),
        (tiny_model("qwen3.5", layer_types=3 * ["linear_attention"]), "none of its layers attends"),
    ]:
        with pytest.raises(ValueError, match=message):
            enable(model)
        assert "forward" not in vars(model.model) | vars(model.model.layers[0].linear_attn)


def test_ask_and_eval_serve_a_multimodal_checkpoint(tmp_path, capsys, kernel_calls):
    folder = str(save_checkpoint(tiny_model("qwen3.5-multimodal"), tmp_path / "model"))
    (text := tmp_path / "text.txt").write_text("Ada wrote the first program.")
    assert main(["ask", str(text), "Who?", "--model", folder, "--max-new-tokens", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["answer_tokens"] == 3
    assert len(kernel_calls) == 2 * (1 + 3 + CHECKPOINT_GAP)
    assert (
        main(["eval", "--model", folder, "--formats", "int8,tq2", "--tokens", "640", "--needles", "0", "--json"]) == 0
    )
    exact, fine, coarse = (row["kl_divergence"] for row in json.loads(capsys.readouterr().out)["results"])
    assert 0 == exact < fine < coarse

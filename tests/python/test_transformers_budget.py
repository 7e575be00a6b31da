"""The memory budget."""

import re

import pytest
import torch
from plug_in_support import feed, generate, left_padding, relative_error
from tiny_models import random_tokens, tiny_model
from transformers import GenerationConfig

import longfold as lf
from longfold._sizes import parse_bytes
from longfold.transformers import enable
from longfold.transformers._budget import Budget, Planner

TOKENS = 1000


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def smallest_budget(model, max_tokens=TOKENS):
    with pytest.raises(ValueError, match="cannot hold") as refusal:
        enable(model, memory_budget="1kB", max_tokens=max_tokens)
    return int(re.search(r"the smallest that can is (\d+) bytes", str(refusal.value))[1])


def bytes_of(name):
    """The most that one layer of a tiny model with heads of 64 takes in this format."""
    return lf.Cache(1, 2, 64, keys=name, values=name, max_tokens=TOKENS, device="cpu").max_bytes(0)


def watch_peak(model, cache):
    peaks = [0]
    for module in model.modules():
        module.register_forward_hook(lambda *_: peaks.append(max(peaks.pop(), cache.reserved_bytes)))
    return peaks


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3-multimodal", "gpt-oss", "gpt2", "qwen3.5"])
@pytest.mark.parametrize("times", [1, 1.3])
def test_the_cache_never_exceeds_its_budget(architecture, times, capsys):
    model, tokens = tiny_model(architecture), random_tokens(1, TOKENS + 1) % 250
    least = smallest_budget(model)
    with pytest.raises(ValueError, match="cannot hold 1,000 tokens"):
        enable(model, memory_budget=least - 1, max_tokens=TOKENS)
    cache = enable(model, memory_budget=int(times * least), max_tokens=TOKENS)
    assert set(cache.formats) == {None}
    peak = watch_peak(model, cache)
    feed(model, cache, tokens[:, :TOKENS], [10, 300, 1, 1, 488, 200])
    assert 0.4 * least < peak[0] <= times * least
    plan = capsys.readouterr().err
    assert plan.count("Longfold holds 1,000 tokens in at most") == 1
    assert all(keys in plan and values in plan for keys, values in filter(None, cache.formats))
    with pytest.raises(ValueError, match="max_tokens=1000"):
        model(tokens[:, TOKENS:], past_key_values=cache)
    assert cache.get_seq_length() == TOKENS


def test_a_wide_budget_compresses_nothing():
    model = tiny_model()
    cache = enable(model, memory_budget="1 GiB")
    model(inputs_embeds=torch.randn(1, 3, 64), past_key_values=cache)
    assert cache.formats == [("f16", "f16")] * 2


def test_bits_go_to_the_layer_that_needs_them():
    model, tokens = tiny_model(num_hidden_layers=4, head_dim=64), random_tokens(1, TOKENS)
    for layer in (0, 1, 3):
        model.model.layers[layer].self_attn.o_proj.weight *= 0.01
    uniform = bytes_of("tq3") * 4
    caches = enable(model, memory_budget=uniform, max_tokens=TOKENS), enable(model, "tq3")
    expected = model(tokens).logits[:, 900:]
    planned, plain = (relative_error(feed(model, x, tokens, [900, 100])[:, 900:], expected) for x in caches)
    assert "int8" in caches[0].formats[2]
    assert planned < 0.7 * plain


def test_an_even_plan_changes_a_layer_only_to_spend_spare_bytes():
    recipe = enable(tiny_model(head_dim=64), device="cpu")._batch.recipe
    usual = {"int8": 1, "tq4": 10, "int4": 20}
    names = [*usual, "tq3", "tq2", *(f"basis-tq{bits}" for bits in range(1, 5))]
    harms = {(i, side, name): usual.get(name, 100) for i in (0, 1) for side in ("keys", "values") for name in names}
    harms[1, "keys", "int4"] = 9

    def formats_within(nbytes):
        planner = Planner(Budget(nbytes, TOKENS, keys_may_have_basis=True, head=None), recipe, rows=1)
        return [str(each) for each in planner.plan_evenly(harms).formats]

    assert bytes_of("int4") == bytes_of("tq4")
    assert formats_within(2 * bytes_of("tq4")) == ["tq4", "tq4"]
    assert sum("int8" in each for each in formats_within((3 * bytes_of("tq4") + bytes_of("int8")) // 2)) == 1


def test_beams_and_batches_share_the_budget():
    model, prompt, mask = tiny_model("gemma2"), random_tokens(2, 300), left_padding([0, 50], 300)
    budget = 4 * smallest_budget(model, 400)
    cache = enable(model, memory_budget=budget, max_tokens=400)
    with pytest.raises(ValueError, match="cannot hold 6 sequences of 400 tokens"):
        generate(model, prompt, cache, mask, num_beams=3)
    with pytest.raises(ValueError, match="would hold 401 tokens"):
        generate(model, prompt, cache, mask, max_new_tokens=102)
    peak = watch_peak(model, cache)
    generate(model, prompt, cache, mask, num_beams=2, max_new_tokens=101)
    assert budget / 2 < peak[0] <= budget
    with pytest.raises(ValueError, match="among 4 sequences, not 6"):
        cache.batch_repeat_interleave(3)


def test_drafts_and_a_deep_crop_reach_max_tokens():
    model, prompt = tiny_model(), random_tokens(1, 600) % 5
    cache = enable(model, memory_budget=smallest_budget(model, 639), max_tokens=639)
    model(prompt[:, :590], past_key_values=cache)
    cache.crop(65 - 590)
    with pytest.raises(ValueError, match="would hold 647 tokens"):
        generate(model, prompt, cache, prompt_lookup_num_tokens=8, max_new_tokens=40)
    drafted = generate(model, prompt, cache, prompt_lookup_num_tokens=8, max_new_tokens=32).sequences
    generate(model, drafted, cache, max_new_tokens=8)
    assert cache.get_seq_length() == 639


def test_a_budget_takes_the_formats_of_a_file_that_fits(tmp_path):
    model = tiny_model()
    saved = enable(model, "tq3")
    model(random_tokens(1, 900), past_key_values=saved)
    saved.save(tmp_path / "file")
    cache = enable(model, memory_budget="1MB", max_tokens=TOKENS)
    cache.load(tmp_path / "file")
    assert (cache.formats, cache.nbytes) == (saved.formats, saved.nbytes)
    for options, message in [
        ({"memory_budget": smallest_budget(model), "max_tokens": TOKENS}, "exceed the memory budget"),
        ({"memory_budget": "1MB", "max_tokens": 500}, "more than max_tokens"),
        ({"memory_budget": "1MB", "max_tokens": 899}, "more than max_tokens"),
    ]:
        with pytest.raises(lf.FileError, match=message):
            enable(model, **options).load(tmp_path / "file")


def test_a_rope_that_changes_gets_no_basis_for_its_keys():
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    cache = enable(model, memory_budget=smallest_budget(model), max_tokens=TOKENS)
    model(random_tokens(1, 10), past_key_values=cache)
    assert {keys for keys, _ in cache.formats} == {"tq2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_budget": "plenty"}, "expected a size"),
        ({"memory_budget": -5}, "cannot hold"),
        ({"memory_budget": "1GB", "format": "int4"}, "chooses the formats"),
        ({"memory_budget": "1GB", "max_tokens": 0}, "max_tokens must be from 1"),
        ({"max_tokens": 100}, "there is none"),
    ],
)
def test_wrong_budgets_are_refused_at_enable(options, message):
    model = tiny_model()
    with pytest.raises(ValueError, match=message):
        enable(model, **options)
    assert "forward" not in vars(model.base_model)


def test_sizes():
    assert list(map(parse_bytes, ["2GB", "1.5 GiB", "40m", "123"])) == [2 * 10**9, 3 << 29, 40 * 10**6, 123]


def test_max_tokens_is_checked_against_a_generation_config():
    model = tiny_model()
    cache = enable(model, memory_budget="1MB", max_tokens=60)
    with pytest.raises(ValueError, match="max_tokens=60"):
        model.generate(
            random_tokens(1, 9), past_key_values=cache, generation_config=GenerationConfig(max_new_tokens=99)
        )
    assert cache.get_seq_length() == 0

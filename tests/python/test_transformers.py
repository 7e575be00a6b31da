"""The plug-in against Transformers' eager attention, on small random models."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest.mock import Mock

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
from tiny_models import ARCHITECTURES, WINDOW, random_tokens, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, StaticCache

from longfold.transformers import disable, enable


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_generate_matches_transformers(architecture):
    model, prompt = tiny_model(architecture), random_tokens(1, 150)
    expected = generate(model, prompt)
    cache = exact_cache(model)
    assert_same_generation(generate(model, prompt, cache), expected)
    assert cache.get_seq_length() == 161
    assert all(layer.keys is None and layer.values is None for layer in cache.layers)


@pytest.mark.parametrize("architecture", ["llama", "qwen3-sliding"])
def test_generate_on_webgpu(architecture):
    model, prompt, mask = tiny_model(architecture), random_tokens(2, 70), left_padding([0, 9], 70)
    expected = generate(model, prompt, mask=mask, max_new_tokens=3)
    assert_same_generation(generate(model, prompt, exact_cache(model, "webgpu"), mask, max_new_tokens=3), expected)


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_attention_reads_the_compressed_tokens(device):
    model, tokens = tiny_model(), random_tokens(1, 203)
    expected = model(tokens).logits[:, 200:]
    errors = {}
    for name in ("int8", "int4", "tq2"):
        cache = enable(model, name, hot_tokens=0, device=device)
        errors[name] = relative_error(feed(model, cache, tokens, [200, 1, 2])[:, 200:], expected)
    assert errors["int8"] < 0.03
    assert 2 * errors["int8"] < errors["int4"] < errors["tq2"] / 2


def test_keys_values_and_layers_take_their_own_formats():
    model, tokens = tiny_model(), random_tokens(1, 400)

    def nbytes(*args, **options):
        cache = enable(model, *args, **options)
        model(tokens, past_key_values=cache)
        return cache.nbytes

    mixed = nbytes("int4", keys=["int8", "int4"])
    assert nbytes() == nbytes("int4") < mixed < nbytes("int4", keys="int8") < nbytes("int8") < nbytes("f16")
    assert nbytes("int8", values="int4") == nbytes("int4", keys="int8")


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_a_16_bit_model_is_as_close_to_float32_as_with_its_own_cache(dtype, name):
    model, tokens = tiny_model(), random_tokens(1, 100)
    true = model(tokens).logits
    model.to(dtype)
    found = feed(model, enable(model, name), tokens, [90, 1, 9])
    assert found.dtype == dtype
    assert relative_error(found, true) < 1.2 * relative_error(model(tokens).logits, true)


def test_autocast():
    model, tokens = tiny_model(), random_tokens(1, 100)
    true = model(tokens).logits
    with torch.autocast("cpu", torch.bfloat16):
        found, own = feed(model, enable(model), tokens, [90, 10]), model(tokens).logits
    assert relative_error(found, true) < 1.2 * relative_error(own, true)


def test_a_batch_takes_one_call_a_layer(monkeypatch):
    model, tokens, mask = tiny_model(), random_tokens(3, 20), left_padding([0, 7, 19], 20)
    cache = enable(model)
    native = Mock(wraps=cache._batch.pages._native)
    monkeypatch.setattr(cache._batch.pages, "_native", native)
    generate(model, tokens, cache, mask, max_new_tokens=2)
    assert [call.args[2] for call in native.step.call_args_list] == [[20, 13, 1]] * 2 + [[1, 1, 1]] * 2


def test_embeddings_and_positional_arguments():
    model, tokens, mask = tiny_model(), random_tokens(2, 30), left_padding([0, 4], 30)
    expected = model.model(tokens, mask).last_hidden_state[:, 4:]
    embeddings = model.model.embed_tokens(tokens)
    found = model.model(None, mask, None, exact_cache(model), embeddings).last_hidden_state[:, 4:]
    assert_same_logits(found, expected)


def test_padding_takes_no_pages():
    model, tokens = tiny_model(), random_tokens(1, 600)
    padded, plain = enable(model), enable(model)
    model(tokens, attention_mask=left_padding([590], 600), past_key_values=padded)
    model(tokens[:, 590:], past_key_values=plain)
    assert padded.nbytes == plain.nbytes


def test_no_tensor_grows_with_the_square_of_the_prompt():
    class LargestTensor(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    model, tokens, mask = tiny_model("qwen3-sliding"), random_tokens(1, 1000), left_padding([3], 1000)
    with LargestTensor() as ours:
        model.model(tokens, mask, past_key_values=enable(model))
    with LargestTensor() as theirs:
        model.model(tokens, mask)
    assert ours.elements <= 1000 * model.config.intermediate_size < 1000**2 <= theirs.elements


def test_reordering_moves_compressed_tokens_without_cross_talk():
    model, prompts, continuations = tiny_model(), random_tokens(3, 200), random_tokens(3, 3, seed=1)
    order = torch.tensor([2, 2, 0])
    reordered, direct = enable(model, hot_tokens=4), enable(model, hot_tokens=4)
    model(prompts, past_key_values=reordered)
    reordered.reorder_cache(order)
    model(prompts[order], past_key_values=direct)
    assert reordered.nbytes < direct.nbytes  # The repeated row shares its pages.
    assert_same_logits(feed(model, reordered, continuations, 1), feed(model, direct, continuations, 1))


def test_one_prompt_widens_to_a_batch():
    model, prompt, continuations = tiny_model(), random_tokens(1, 50), random_tokens(3, 5, seed=1)
    cache = exact_cache(model)
    model(prompt, past_key_values=cache)
    with pytest.raises(ValueError, match="holds 1 sequences, but the input has 3"):
        model(continuations, past_key_values=cache)
    cache.batch_repeat_interleave(3)
    expected = model(torch.cat([prompt.expand(3, -1), continuations], dim=1)).logits[:, 50:]
    assert_same_logits(model(continuations, past_key_values=cache).logits, expected)


def test_crop_reaches_into_a_rows_padding():
    model, tokens, mask = tiny_model(), random_tokens(2, 80), left_padding([0, 70], 80)
    cache = exact_cache(model)
    model(random_tokens(2, 80), attention_mask=mask, past_key_values=cache)
    cache.crop(-20)
    mask = left_padding([0, 60], 80)
    found = model(tokens[:, 60:], attention_mask=mask, past_key_values=cache).logits
    assert_same_logits(found, model(tokens, attention_mask=mask).logits[:, 60:])


def test_a_crop_that_cannot_be_made_changes_nothing():
    model, tokens, mask = tiny_model("qwen2-sliding"), random_tokens(2, 501), left_padding([490, 0], 501)
    cache, untouched = enable(model), enable(model)
    for each in (cache, untouched):
        model(tokens[:, :500], attention_mask=mask[:, :500], past_key_values=each)
    for count, message in [(-400, "window"), (-501, "from -500 to 0"), (3, "minus the number")]:
        with pytest.raises(ValueError, match=message):
            cache.crop(count)
    found, expected = (model(tokens[:, 500:], mask, past_key_values=each).logits for each in (cache, untouched))
    assert torch.equal(found, expected)


def test_sliding_layers_free_old_pages():
    model = tiny_model("qwen2-sliding", max_window_layers=0)
    cache = enable(model, "f16")
    feed(model, cache, random_tokens(1, 320), 64)
    early = cache.nbytes
    feed(model, cache, random_tokens(1, 640), 64)
    assert cache.nbytes == early


def test_reset_and_deepcopy():
    model, tokens = tiny_model(), random_tokens(1, 90)
    expected = model(tokens).logits
    cache = exact_cache(model)
    model(random_tokens(2, 30, seed=1), past_key_values=cache)
    cache.reset()
    assert cache.nbytes == cache.get_seq_length() == 0
    model(tokens[:, :80], past_key_values=cache)
    duplicate = copy.deepcopy(cache)
    model(random_tokens(1, 7, seed=2), past_key_values=cache)
    assert_same_logits(model(tokens[:, 80:], past_key_values=duplicate).logits, expected[:, 80:])


def test_a_cache_is_freed_with_its_last_reference():
    model = tiny_model()
    cache = enable(model)
    model(random_tokens(1, 10), past_key_values=cache)
    pages = weakref.ref(cache._batch)
    gc.disable()
    try:
        del cache
        assert pages() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(("cached", "new"), [(0, 1), (0, 50), (100, 1), (100, 20 * WINDOW)])
def test_a_forward_that_fails_midway_leaves_no_trace(failure, cached, new):
    model = tiny_model("qwen3-sliding", num_hidden_layers=3)
    tokens = random_tokens(2, cached + 5)
    cache = exact_cache(model)
    if cached:
        model(tokens[:, :cached], past_key_values=cache)

    def fail(*_):
        raise failure

    with model.model.layers[2].register_forward_pre_hook(fail), pytest.raises(failure):
        model(random_tokens(2, new, seed=1), past_key_values=cache)
    assert cache.get_seq_length() == cached
    assert_same_logits(model(tokens[:, cached:], past_key_values=cache).logits, model(tokens).logits[:, cached:])


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("architecture", ["qwen2-sliding", "gpt2"])
def test_calls_without_our_cache_are_unchanged(architecture, implementation):
    model, tokens, mask = tiny_model(architecture), random_tokens(2, 60), left_padding([0, 7], 60)
    model.set_attn_implementation(implementation)

    def results():
        caches = [None, DynamicCache(config=model.config), StaticCache(model.config, max_cache_len=64)]
        return torch.stack([model(tokens, attention_mask=mask, past_key_values=cache).logits for cache in caches])

    expected = results()
    model(tokens, past_key_values=enable(model))
    assert torch.equal(results(), expected)


@pytest.mark.parametrize("architecture", ["llama", "gemma3-multimodal"])
def test_only_the_given_model_changes_and_disable_restores_it(architecture):
    model, tokens = tiny_model(architecture), random_tokens(1, 10)
    sibling = type(model)(model.config).eval()
    attributes, configuration = [dict(vars(module)) for module in model.modules()], model.config.to_json_string()
    enable(model)
    cache = enable(model)
    assert model.config.to_json_string() == configuration
    with pytest.raises(ValueError, match=r"longfold\.transformers\.enable"):
        sibling(tokens, past_key_values=cache)

    disable(model)
    disable(model)
    assert [vars(module) for module in model.modules()] == attributes
    with pytest.raises(ValueError, match=r"longfold\.transformers\.enable"):
        model(tokens, past_key_values=cache)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_enabled_model_uses_its_own_weights(duplicate):
    model, tokens = tiny_model(), random_tokens(1, 20)
    expected = model(tokens).logits
    cache = exact_cache(model)
    twin = duplicate(model)
    model.model.norm.weight.zero_()
    assert_same_logits(twin(tokens, past_key_values=cache).logits, expected)


def test_threads_share_a_model_but_not_a_cache():
    model = tiny_model()
    prompts = [random_tokens(1, 40, seed) for seed in range(3)]
    expected = [model(prompt).logits for prompt in prompts]
    caches = [exact_cache(model), exact_cache(model), DynamicCache()]
    all_inside_forward = Barrier(3, timeout=60)

    def wait(*_):
        all_inside_forward.wait()

    with model.model.layers[1].register_forward_pre_hook(wait), ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda prompt, cache: feed(model, cache, prompt, [39, 1]), prompts, caches))
    assert_same_logits(torch.stack(found), torch.stack(expected))


@pytest.mark.parametrize(
    ("make_model", "options", "message"),
    [
        (lambda: tiny_model("gemma3", use_bidirectional_attention=True), {}, "bidirectional"),
        (lambda: tiny_model("gpt2", add_cross_attention=True), {}, "cross-attention"),
        (lambda: tiny_model().double(), {}, "float64"),
        (lambda: tiny_model().to("meta"), {}, "on meta"),
        (tiny_model, {"format": "int5"}, "int5"),
        (tiny_model, {"device": "abacus"}, "abacus"),
    ],
)
def test_enable_refuses_by_name(make_model, options, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        enable(model, **options)
    assert "forward" not in vars(model.base_model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.tensor([[0, 1, 0, 1, 1, 1]])}, "same cached tokens"),
        ({"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]])}, "same cached tokens"),
        ({"attention_mask": None}, "same cached tokens"),
        ({"attention_mask": torch.ones(1, 2)}, r"shape \[1, 2\], but .* \[1, 6\]"),
        ({"attention_mask": torch.zeros(1, 1, 2, 6)}, "not a 4-D one"),
        ({"attention_mask": {"full_attention": None}}, "not a dict"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "is_causal"),
        ({"use_cache": False}, "use_cache"),
        ({"position_ids": torch.tensor([[0, 1]])}, "starts at position 0, but its cached tokens end at 2"),
        ({"position_ids": torch.tensor([[4, 0]])}, "packed samples"),
        ({"cu_seq_lens_q": torch.tensor([0, 1, 2])}, "cu_seq_lens_q"),
        ({"position_bias": torch.ones(1, 4, 2, 6)}, "position_bias"),
    ],
)
def test_forward_refuses_by_name(arguments, message):
    model, tokens, mask = tiny_model("qwen2"), random_tokens(1, 6), left_padding([1], 6)
    cache = enable(model)
    model(tokens[:, :4], attention_mask=mask[:, :4], past_key_values=cache)
    with pytest.raises(ValueError, match=message):
        model(tokens[:, 4:], past_key_values=cache, **{"attention_mask": mask, **arguments})
    assert cache.get_seq_length() == 4


def test_a_cache_of_another_shape_is_refused():
    model, other = tiny_model("qwen2"), tiny_model("qwen2-sliding")
    enable(model)
    with pytest.raises(ValueError, match="made for a model with"):
        model(random_tokens(1, 4), past_key_values=enable(other))


def test_training_is_refused_but_a_forward_outside_no_grad_works():
    model, tokens = tiny_model(attention_dropout=0.1), random_tokens(1, 8)
    with torch.enable_grad():
        logits = model(tokens, past_key_values=exact_cache(model)).logits
        assert_same_logits(logits, model(tokens).logits)
        with pytest.raises(RuntimeError, match="no backward pass"):
            logits.sum().backward()
        with pytest.raises(ValueError, match="training"):
            model.train()(tokens, past_key_values=enable(model))
    with pytest.raises(ValueError, match="dropout"):
        model(tokens, past_key_values=enable(model))

"""Models that are compiled, or dispatched by Accelerate, and caches that are pickled."""

import copy
import pickle

import pytest
import torch
from architecture_sweep import small_model
from plug_in_support import (
    assert_same_generation,
    assert_same_logits,
    exact_cache,
    feed,
    generate,
    left_padding,
)
from tiny_models import random_tokens, tiny_model
from transformers import AutoModelForCausalLM

from longfold.transformers import disable, enable

TOKENS = random_tokens(2, 300) % 250 + 1


@pytest.fixture(autouse=True)
def _without_gradients_or_compiled_code():
    with torch.no_grad():
        yield
    torch.compiler.reset()


class CountingBackend:
    """Goes through PyTorch's functionalization, which drops and reorders operators as Inductor's input does."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_a_compiled_model_is_one_graph_that_serves_every_step(architecture):
    model = (
        tiny_model(architecture, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
        if architecture == "qwen3.5"
        else tiny_model(num_hidden_layers=1)
    )
    expected, backend = model(TOKENS[:, :26]).logits, CountingBackend()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(2):
        assert_same_logits(feed(compiled, exact_cache(compiled), TOKENS[:, :26], [20] + [1] * 6), expected)
    assert backend.graphs <= 3


@pytest.mark.parametrize("part", ["forward", "decoder", "layers"])
def test_generate_with_a_compiled_part(part):
    model, mask = tiny_model(num_hidden_layers=1), left_padding([0, 7], 30)
    expected, cache, backend = generate(model, TOKENS[:, :30], mask=mask), exact_cache(model), CountingBackend()
    if part == "forward":
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    else:
        (model.model if part == "decoder" else model.model.layers[0]).compile(backend=backend, fullgraph=True)
    assert_same_generation(generate(model, TOKENS[:, :30], cache, mask), expected)
    assert 1 <= backend.graphs <= 4


def test_a_compiled_decoder_keeps_padding_out_of_its_states():
    model, mask = tiny_model("qwen3.5"), torch.tensor([[1, 1, 0, 0, 1, 1]])
    expected, cache = model(TOKENS[:1, [0, 1, 4, 5]]).logits[:, 2:], exact_cache(model)
    model.model.compile(backend="eager")
    assert_same_logits(model(TOKENS[:1, :6], attention_mask=mask, past_key_values=cache).logits[:, 4:], expected)


def test_a_compiled_pass_that_fails_leaves_no_trace_and_has_no_gradient():
    model = tiny_model(num_hidden_layers=1)
    cache, compiled = exact_cache(model), torch.compile(model.model, backend=CountingBackend(), fullgraph=True)
    embeddings = model.model.embed_tokens(TOKENS[:, :20])
    with torch.enable_grad():
        with pytest.raises(ValueError, match=r"NaN|nan"):
            compiled(inputs_embeds=embeddings * torch.nan, past_key_values=cache)
        found = compiled(inputs_embeds=embeddings, past_key_values=cache)[0]
        with pytest.raises(RuntimeError, match="no backward pass"):
            found.sum().backward()
    assert_same_logits(found, model.model(TOKENS[:, :20])[0])
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize(
    ("make", "on_disk"),
    [
        (lambda: tiny_model("qwen3.5"), "model.layers.0"),
        (lambda: tiny_model("qwen3.5"), "model.embed_tokens"),
        (lambda: small_model("minicpm3", tie_word_embeddings=False), "model.layers.1"),
    ],
)
def test_a_part_on_disk(make, on_disk, tmp_path):
    pytest.importorskip("accelerate")
    model = make()
    model.save_pretrained(tmp_path)
    parts = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    parts += [f"model.layers.{layer}" for layer in range(len(model.model.layers))]
    device_map = dict.fromkeys(parts, "cpu") | {on_disk: "disk"}
    dispatched = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "off")
    assert any(weight.is_meta for weight in dispatched.parameters())
    cache = exact_cache(dispatched)
    assert_same_logits(feed(dispatched, cache, TOKENS[:1, :22], [20, 1, 1]), model(TOKENS[:1, :22]).logits)
    assert_same_generation(generate(dispatched, TOKENS[:1, :30], cache), generate(model, TOKENS[:1, :30]))
    assert cache.reused_tokens == 22
    disable(dispatched)
    assert_same_logits(dispatched(TOKENS[:1, :9]).logits, model(TOKENS[:1, :9]).logits)


@pytest.mark.parametrize(
    "options", [{}, {"format": "basis-tq4"}, {"memory_budget": "200kB", "max_tokens": 320}], ids=str
)
def test_a_pickled_cache_goes_on_as_the_original(options, tmp_path):
    model, mask = tiny_model(), left_padding([0, 30], 300)
    cache = enable(model, **options)
    assert pickle.loads(pickle.dumps(cache)).get_seq_length() == 0
    generate(model, TOKENS[:, :290], cache, mask[:, :290], max_new_tokens=1)
    twin = pickle.loads(pickle.dumps(cache))
    assert (twin.nbytes, twin.formats, twin.errors) == (cache.nbytes, cache.formats, cache.errors)
    other = tiny_model(seed=1)
    enable(other)
    with pytest.raises(ValueError, match="another model"):
        generate(other, TOKENS, copy.deepcopy(twin), mask)
    assert_same_generation(generate(model, TOKENS, twin, mask), generate(model, TOKENS, cache, mask))
    assert twin.reused_tokens == 290


def test_a_pickle_holds_no_cropped_token():
    model = tiny_model()
    model(TOKENS[:1, :40], past_key_values=(cache := exact_cache(model)))
    cache.crop(-5)
    data = pickle.dumps(cache)
    assert TOKENS[0, :35].numpy().tobytes() in data
    assert TOKENS[0, 35:40].numpy().tobytes() not in data


@pytest.mark.parametrize("on_disk", [False, True])
def test_offloaded_weights_tell_models_apart(on_disk, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, same, other = tiny_model(), tiny_model(), tiny_model(seed=1)
    for name, each in [("same", same), ("other", other)]:
        if on_disk:
            accelerate.disk_offload(each, tmp_path / name, execution_device="cpu")
        else:
            accelerate.cpu_offload(each, execution_device="cpu")
        enable(each)
    generate(same, TOKENS[:1, :20], cache := exact_cache(same))
    with pytest.raises(ValueError, match="another model"):
        generate(other, TOKENS[:1, :30], cache)
    cache.save(tmp_path / "cache")
    (loaded := exact_cache(model)).load(tmp_path / "cache")
    assert_same_generation(generate(model, TOKENS[:1, :30], loaded), generate(model, TOKENS[:1, :30]))
    assert loaded.reused_tokens == 20


def test_an_adapters_dropout_does_not_stay_in_a_latents_matrix():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["kv_b_proj"], lora_dropout=0.5, init_lora_weights=False)
    model = peft.get_peft_model(small_model("minicpm3"), config)
    cache = exact_cache(model)
    with torch.no_grad():  # As a step of training would.
        model.get_input_embeddings().weight.mul_(2)
    generate(model.train().get_base_model(), TOKENS[:1, :20], cache)
    cache.reset()
    assert_same_logits(model.eval()(TOKENS[:1, :20], past_key_values=cache).logits, model(TOKENS[:1, :20]).logits)
    with pytest.raises(ValueError, match="adapter_names for adapters on kv_b_proj"):
        model(TOKENS[:1, 20:22], past_key_values=cache, adapter_names=["default"])
    assert cache.get_seq_length() == 20

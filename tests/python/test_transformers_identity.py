"""A cache is never continued or saved as that of another model, other weights or other adapters."""

import copy
import gc
import weakref
from pathlib import Path

import pytest
import torch
from identity_support import ON_EACH_DEVICE, TOKENS, Steering, filled_cache
from plug_in_support import assert_same_generation, assert_same_logits, columns_read, exact_cache, feed, generate
from tiny_models import IMAGE_TOKEN, random_tokens, tiny_model

import longfold as lf
from longfold.transformers import enable
from longfold.transformers._admission import text_decoder
from longfold.transformers._checksums import quick_checksums, tensor_digest
from longfold.transformers._identity import Look, model_digest
from longfold.transformers._marks import embedding_marks

REFUSAL = "another model, or under other weights or adapters"


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def assert_refuses(model, cache, widths=(1, 10)):
    for width in widths:
        with pytest.raises(ValueError, match=REFUSAL):
            model(TOKENS[:, 30 : 30 + width], past_key_values=cache)
    with pytest.raises(ValueError, match=REFUSAL):
        generate(model, TOKENS, cache)
    assert cache.get_seq_length() == 30


def assert_continues(model, cache):
    assert_same_logits(model(TOKENS[:, 30:], past_key_values=copy.deepcopy(cache)).logits, model(TOKENS).logits[:, 30:])


def keys_of(model):
    return model.model.layers[1].self_attn.k_proj


def train_one_step(model):
    with torch.enable_grad():
        model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True).step()


def swap_layers(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


CHANGES = {
    "an optimizer's step": train_one_step,
    "load_state_dict": lambda model: model.load_state_dict(tiny_model(seed=1).state_dict()),
    "one number": lambda model: keys_of(model).weight[3, 4].add_(1),
    "a new parameter": lambda model: setattr(keys_of(model), "weight", torch.nn.Parameter(torch.randn(32, 64))),
    "a new bias": lambda model: setattr(keys_of(model), "bias", torch.nn.Parameter(torch.ones(32))),
    "swapped modules": swap_layers,
    "every weight through data": lambda model: [weight.data.mul_(1.1) for weight in model.parameters()],
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_refused_until_a_reset(change, tmp_path):
    model = tiny_model()
    cache = filled_cache(model)
    CHANGES[change](model)
    assert_refuses(model, cache)
    with pytest.raises(ValueError, match=REFUSAL):
        cache.save(tmp_path / "file")
    assert not (tmp_path / "file").exists()
    cache.reset()
    assert_same_generation(generate(model, TOKENS, cache), generate(model, TOKENS))


@pytest.mark.parametrize(
    ("architecture", "path", "name", "value"),
    [
        ("llama", "layers.0.self_attn", "scaling", 1.0),
        ("llama", "layers.0.input_layernorm", "variance_epsilon", 1.0),
        ("llama", "layers.0.mlp", "act_fn", torch.nn.Tanh()),
        ("gemma3", "embed_tokens", "embed_scale", torch.tensor(3.0)),
        ("gpt-oss", "layers.0.mlp.router", "top_k", 1),
        ("qwen3-next", "layers.0.mlp.gate", "norm_topk_prob", False),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_constant_that_is_edited_in_a_layer_makes_another_model(architecture, path, name, value, tmp_path):
    model = tiny_model(architecture)
    cache, layer = filled_cache(model), model.model.get_submodule(path)
    original = getattr(layer, name)
    setattr(layer, name, value)
    for edited in (model, copy.deepcopy(model)):
        assert_refuses(edited, cache, widths=[10])
    with pytest.raises(ValueError, match=REFUSAL):
        cache.save(tmp_path / "file")
    assert_continues(model, filled_cache(model))
    if not isinstance(value, torch.Tensor):  # A model that is built without weights has no number in a buffer.
        setattr((other := tiny_model(architecture)).model.get_submodule(path), name, value)
        exact_cache(other)
        assert_refuses(other, cache, widths=[10])
        assert_continues(other, filled_cache(model))
    setattr(layer, name, original)
    assert_continues(model, cache)


@pytest.mark.parametrize(("architecture", "name"), [("llama", "hidden_act"), ("gpt2", "activation_function")])
def test_the_same_weights_under_another_activation_are_another_model(architecture, name):
    cache, other = filled_cache(tiny_model(architecture)), tiny_model(architecture, **{name: "relu"})
    exact_cache(other)
    assert_refuses(other, cache)


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_edited_rope_frequencies_are_noticed_at_the_next_token(rope, through_data):
    model = tiny_model(rope_parameters={"rope_theta": 1e4, **rope})
    cache, frequencies = filled_cache(model), model.model.rotary_emb.inv_freq
    (frequencies.data if through_data else frequencies)[3] /= 4
    assert_refuses(model, cache)
    frequencies[3] *= 4
    assert_continues(model, cache)


def test_a_dynamic_rope_that_grows_is_the_same_model():
    model = tiny_model(max_position_embeddings=32, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    twin, cache = copy.deepcopy(model), filled_cache(model)
    own = twin(TOKENS[:, :30]).cache
    assert_same_logits(feed(model, cache, TOKENS[:, 30:], 1), feed(twin, own, TOKENS[:, 30:], 1))


@pytest.mark.parametrize(("architecture", "setting"), [("granite", "residual_multiplier"), ("olmo", "clip_qkv")])
def test_any_setting_of_a_model_counts(architecture, setting):
    cache, other = filled_cache(tiny_model(architecture)), tiny_model(architecture, **{setting: 0.5})
    exact_cache(other)
    assert_refuses(other, cache)


@pytest.mark.parametrize("index", [17, (slice(None), 45)], ids=["row", "column"])
def test_a_row_or_column_written_through_data_is_noticed_at_the_next_prompt(index):
    model = tiny_model()
    cache = filled_cache(model)
    keys_of(model).weight.data[index] *= 2
    assert_refuses(model, cache, widths=[10])


@ON_EACH_DEVICE
def test_one_number_written_through_data_is_noticed_by_generate_and_by_a_long_pass(device: str) -> None:
    model, tokens = tiny_model().to(device), random_tokens(1, 94).to(device)
    cache = exact_cache(model, device)
    model(tokens[:, :30], past_key_values=cache)
    for weight in model.model.parameters():
        numbers = weight.data.view(-1)
        before = numbers[-7].clone()
        numbers[-7] += 1
        with pytest.raises(ValueError, match=REFUSAL):
            generate(model, tokens[:, :31], cache)
        numbers[-7] = before
        generate(model, tokens[:, :31], copy.deepcopy(cache), max_new_tokens=1)
        numbers[-7] += 1
        with pytest.raises(ValueError, match=REFUSAL):
            model(tokens[:, 30:], past_key_values=cache)
        numbers[-7] = before
    assert_same_generation(generate(model, tokens, cache), generate(model, tokens))
    assert cache.reused_tokens == 30


@ON_EACH_DEVICE
@pytest.mark.parametrize("default", [False, True])
def test_a_cache_that_starts_after_a_write_through_data_knows_of_it(device: str, default: bool) -> None:
    model, tokens = tiny_model().to(device), TOKENS.to(device)
    cache = enable(model, default=default, dtype="f32", hot_tokens=1024, device=device)
    if default:
        generate(model, tokens)
    keys_of(model).weight.data[3, 4] += 1
    expected = generate(model, tokens, use_cache=False)
    for reused in (0, 39):
        assert_same_generation(generate(model, tokens, None if default else cache), expected)
        assert cache.reused_tokens == reused


@ON_EACH_DEVICE
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_the_quick_checksum_covers_every_part_of_any_tensor(device: str, dtype: torch.dtype) -> None:
    numbers = (torch.randperm(600_008, generator=torch.Generator().manual_seed(0)) % 251).to(device, dtype)
    matrix = numbers[:600_000].view(600, 1000)
    tensors = [numbers, numbers[:1], numbers[:8186], numbers[:16_372], numbers[1:-7], numbers[:-1], matrix.t()]
    tensors += [numbers[::2], numbers[5]]
    expected = quick_checksums(tensors)
    assert quick_checksums([x.cpu() for x in tensors]) == expected
    for index in (0, 1, 5, 8185, 16_371, 300_001, 590_000, 599_999, 600_000, 600_007):
        before = [x.clone() for x in tensors]
        numbers[index] += 1
        found = quick_checksums(tensors)
        assert [x == y for x, y in zip(found, expected, strict=True)] == list(map(torch.equal, tensors, before))
        numbers[index] -= 1
    for swapped in (matrix[[1, 0, *range(2, 600)]], matrix[:, [8, *range(1, 8), 0, *range(9, 1000)]]):
        assert quick_checksums([swapped]) != quick_checksums([matrix])


def test_files_notice_one_number_written_through_data(tmp_path):
    model = tiny_model()
    cache = filled_cache(model)
    cache.save(tmp_path / "file")
    keys_of(model).weight.data[3, 4] += 1
    with pytest.raises(lf.FileError, match=REFUSAL):
        exact_cache(model).load(tmp_path / "file")
    with pytest.raises(ValueError, match=REFUSAL):
        cache.save(tmp_path / "file")


def test_a_cache_goes_only_to_a_model_with_the_same_weights():
    model, twin, other = tiny_model(), tiny_model(), tiny_model(seed=1)
    cache, _, _ = filled_cache(model), exact_cache(twin), exact_cache(other)
    assert_refuses(other, cache)
    assert_continues(twin, cache)
    model.load_state_dict(twin.state_dict())
    assert_continues(model, cache)


@pytest.mark.parametrize("change", ["weight", "hook", "the decoder's hook"])
def test_a_cached_picture_cannot_be_left_out_once_it_would_give_other_keys(change: str, tmp_path: Path) -> None:
    model, tokens = tiny_model("qwen3.5-multimodal"), TOKENS % IMAGE_TOKEN
    tokens[0, :16] = IMAGE_TOKEN
    picture = {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    cache, loaded, types = exact_cache(model), exact_cache(model), (tokens == IMAGE_TOKEN).int()
    model(tokens[:, :30], past_key_values=cache, mm_token_type_ids=types[:, :30], **picture)
    cache.save(tmp_path / "file")
    loaded.load(tmp_path / "file")
    generate(model, tokens, copy.deepcopy(loaded), mm_token_type_ids=types, max_new_tokens=1)
    if change == "weight":
        model.model.visual.patch_embed.proj.weight.data.view(-1)[7] += 9
    else:
        part = model.model.visual.patch_embed if change == "hook" else text_decoder(model).layers[0].mlp
        part.register_forward_hook(Steering())
    for each in (cache, loaded):
        with pytest.raises(ValueError, match="pictures must be read again"):
            generate(model, tokens, each, mm_token_type_ids=types)
    options = picture | {"mm_token_type_ids": types, "max_new_tokens": 2}
    assert_same_generation(generate(model, tokens, cache, **options), generate(model, tokens, **options))
    generate(model, tokens, cache, mm_token_type_ids=types, max_new_tokens=1)


def test_a_setting_that_changes_in_a_live_model():
    model = tiny_model("gemma2")
    cache = filled_cache(model)
    model.config.attn_logit_softcapping = 5.0
    assert_refuses(model, cache, widths=[10])


@pytest.mark.parametrize(
    ("architecture", "name", "value"),
    [("mistral", "sliding_window", None), ("qwen3-sliding", "layer_types", ["full_attention"] * 2)],
)
def test_windows_that_change_after_enable(architecture: str, name: str, value: object) -> None:
    model = tiny_model(architecture)
    cache = exact_cache(model)
    setattr(model.config, name, value)
    with pytest.raises(ValueError, match=f"{name} has changed since enable"):
        generate(model, TOKENS, cache)
    for layer in model.model.layers:
        layer.self_attn.sliding_window = None
    assert_same_generation(generate(model, TOKENS, exact_cache(model)), generate(model, TOKENS))


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny_model()
        cache = filled_cache(model)
        assert_continues(model, cache)
        keys_of(model).weight.mul_(2)
        assert_refuses(model, cache, widths=[10])


def test_the_check_stays_out_of_a_compiled_model():
    model = tiny_model(num_hidden_layers=1)
    embeddings, compiled = model.get_input_embeddings()(TOKENS), torch.compile(model, backend="eager")
    assert_same_logits(
        compiled(inputs_embeds=embeddings, past_key_values=exact_cache(model)).logits, model(TOKENS).logits
    )
    torch.compiler.reset()


def test_weights_that_change_during_generate():
    model = tiny_model()
    cache = exact_cache(model)

    def change(_, scores):
        keys_of(model).weight.mul_(1.1)
        return scores

    with pytest.raises(ValueError, match="changed during generate"):
        generate(model, TOKENS, cache, logits_processor=[change])
    assert cache.get_seq_length() == 0


def test_the_check_keeps_neither_a_model_nor_a_replaced_weight_alive():
    model = tiny_model()
    filled_cache(model)
    weight, decoder = weakref.ref(keys_of(model).weight), weakref.ref(model.model)
    CHANGES["a new parameter"](model)
    assert weight() is None
    del model
    gc.collect()
    assert decoder() is None


@ON_EACH_DEVICE
def test_the_digests_in_files_never_change(device):
    numbers = (torch.arange(600_001) % 1001 / 8).to(device)
    assert tensor_digest(numbers).hex()[:16] == tensor_digest(numbers.bfloat16()).hex()[:16] == "8a26e63b9d78b542"
    assert embedding_marks(numbers[:6].view(2, 3)).tolist() == [-1127048647664467970, -366727786248273922]
    model = tiny_model()
    for weight in model.parameters():
        weight.copy_(numbers[: weight.numel()].view_as(weight))
    assert model_digest(model.to(device).model, Look.SAMPLE)[:16] == "87a94bd01ad66aa1"


class TestAdapters:
    @staticmethod
    def lora(**options):
        peft = pytest.importorskip("peft")
        return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)

    def with_adapters(self, model, **options):
        wrapped = pytest.importorskip("peft").get_peft_model(model, self.lora(**options), adapter_name="first")
        wrapped.add_adapter("second", self.lora(**options))
        return wrapped.eval()

    @pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["input_layernorm"]}], ids=str)
    def test_live_and_in_a_file(self, options, tmp_path):
        model = tiny_model()
        of_base = filled_cache(model)
        wrapped = self.with_adapters(model, **options)
        assert_refuses(wrapped, of_base)
        cache = filled_cache(model)
        cache.save(tmp_path / "file")

        def assert_is_another_model():
            assert_refuses(wrapped, cache)
            with pytest.raises(lf.FileError, match=REFUSAL):
                exact_cache(model).load(tmp_path / "file")

        with wrapped.disable_adapter():
            assert_is_another_model()
            assert_continues(wrapped, of_base)
        wrapped.set_adapter("second")
        assert_is_another_model()

        wrapped.add_adapter("third", self.lora())
        wrapped.set_adapter("first")
        assert_continues(wrapped.eval(), cache)
        loaded = exact_cache(model)
        loaded.load(tmp_path / "file")
        with columns_read(model) as read:
            assert_same_generation(generate(model, TOKENS, loaded), generate(model, TOKENS))
        assert read[0] == 10

    def test_a_scale_or_a_merge(self):
        model = tiny_model()
        wrapped, of_base = self.with_adapters(model), exact_cache(model)
        with wrapped.disable_adapter():
            model(TOKENS[:, :30], past_key_values=of_base)
        cache = filled_cache(model)
        model.model.layers[0].self_attn.v_proj.scale_layer(2)
        assert_refuses(wrapped, cache, widths=[10, 1])
        assert_refuses(wrapped.merge_and_unload(), of_base)

    def test_an_adapter_for_each_row(self):
        model, tokens = tiny_model(), random_tokens(2, 31)
        wrapped, cache = self.with_adapters(model), exact_cache(model)
        wrapped(tokens[:, :30], past_key_values=cache, adapter_names=["first", "second"])
        with pytest.raises(ValueError, match=REFUSAL):
            wrapped(tokens[:, 30:], past_key_values=cache, adapter_names=["second", "first"])
        found = wrapped(tokens[:, 30:], past_key_values=cache, adapter_names=["first", "second"]).logits
        assert_same_logits(found, wrapped(tokens, adapter_names=["first", "second"]).logits[:, 30:])

    def test_a_row_keeps_its_adapter_when_rows_are_picked(self):
        model, tokens = tiny_model(), random_tokens(2, 31)
        wrapped, cache = self.with_adapters(model), exact_cache(model)
        wrapped(tokens[:, :30], past_key_values=cache, adapter_names=["first", "second"])
        wrapped.base_model.set_adapter(["first", "second"])
        with pytest.raises(ValueError, match=REFUSAL):
            wrapped(tokens[:, 30:], past_key_values=cache)
        wrapped.set_adapter("first")
        rows, names = [1, 0, 1], ["second", "first", "second"]
        cache.batch_select_indices(rows[:2])
        with pytest.raises(ValueError, match=REFUSAL):
            wrapped(tokens[rows[:2], 30:], past_key_values=cache, adapter_names=["first", "second"])
        cache.batch_select_indices([0, 1, 0])
        found = wrapped(tokens[rows, 30:], past_key_values=cache, adapter_names=names).logits
        assert_same_logits(found, wrapped(tokens[rows], adapter_names=names).logits[:, 30:])

    def test_activated_lora_whose_invocation_moves(self):
        tokens = TOKENS.clone()
        tokens[0, 5:7] = tokens[0, 35:37] = torch.tensor([255, 256])
        wrapped = self.with_adapters(tiny_model(), task_type="CAUSAL_LM", alora_invocation_tokens=[255, 256])
        cache = exact_cache(wrapped)
        generate(wrapped, tokens[:, :30], cache, max_new_tokens=1)
        assert_same_generation(generate(wrapped, tokens, cache), generate(wrapped, tokens))

    @staticmethod
    def with_learned_prompt(model, kind):
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()

    @pytest.mark.filterwarnings("ignore:Position ids are not supported")
    def test_prompt_tuning_does_not_take_the_base_models_tokens(self):
        model = tiny_model()
        cache, wrapped = filled_cache(model), self.with_learned_prompt(model, "PromptTuningConfig")
        assert_same_generation(generate(wrapped, TOKENS, cache), generate(wrapped, TOKENS))

    def test_prefix_tuning_is_refused_by_name(self):
        model = tiny_model()
        cache, wrapped = filled_cache(model), self.with_learned_prompt(model, "PrefixTuningConfig")
        for call in (
            lambda: exact_cache(wrapped),
            lambda: generate(wrapped, TOKENS, cache),
            lambda: wrapped(TOKENS, past_key_values=cache),
            lambda: wrapped(TOKENS, cache=cache),
            lambda: wrapped.forward(TOKENS, cache=cache),
        ):
            with pytest.raises(ValueError, match="prefix tuning"):
                call()
        assert_continues(model, cache)

    def test_transformers_own_adapter_calls(self):
        model = tiny_model()
        model.add_adapter(self.lora())
        cache = filled_cache(model.eval())
        model.disable_adapters()
        assert_refuses(model, cache)
        model.enable_adapters()
        assert_continues(model, cache)

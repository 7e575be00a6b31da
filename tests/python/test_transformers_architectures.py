"""Models are admitted by what they do. `architecture_sweep.py` tries every type, and this a sample of each kind."""

import copy
import pickle

import pytest
import torch
from architecture_sweep import VOCABULARY, WINDOW, small_model, verdict, worst_error
from cuda_support import NEEDS_CUDA
from plug_in_support import assert_same_generation, assert_same_logits, exact_cache, feed, generate, relative_error
from tiny_models import random_tokens, tiny_model
from transformers import AutoModelForImageTextToText, DynamicCache
from transformers.models.llama import modeling_llama

from longfold.transformers import enable

TOKENS = random_tokens(2, 330) % 250 + 1
SHARED = {"num_kv_shared_layers": 2}
SPECIAL = {"gemma4_text": SHARED, "llama4_text": {}, "deepseek_v3": {}, "falcon_h1": {}, "jamba": {}}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_moe",
        "mixtral",
        "gpt_neox",
        "opt",
        "bart",
        "roberta",
        "gemma3n_text",
        "lfm2",
        "granitemoehybrid",
        *SPECIAL,
    ],
)
def test_a_sample_of_the_sweep(model_type):
    name, remark = verdict(model_type)
    assert name == "right", remark


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("diffllama", "layer 0 attends twice"),
        ("moshi", "a window of 40, which its attention does not use"),
        ("doge", "a mask or a bias of its own"),
        ("deepseek_v32", "an indexer"),
        ("bloom", "computes its attention itself"),
        ("mamba", "none of its layers attends"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_model_as_it_was(model_type, cause):
    model = small_model(model_type)
    before = [set(vars(module)) | {type(vars(module).get("config"))} for module in model.modules()]
    with pytest.raises(ValueError, match=f"type '{model_type}'.*because .*{cause}"):
        enable(model)
    assert [set(vars(module)) | {type(vars(module).get("config"))} for module in model.modules()] == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_familiar_name_with_another_attention_is_caught(dtype, monkeypatch):
    own = modeling_llama.eager_attention_forward

    def with_distance_penalty(module, q, k, v, mask, **options):
        return own(module, q, k, v, mask + 2 * torch.arange(k.shape[2], dtype=q.dtype), **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", with_distance_penalty)
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn gives other results"):
        enable(tiny_model().to(dtype))


def test_the_check_leaves_the_mode_and_the_random_numbers_alone_and_runs_again_after_a_change():
    model = tiny_model("mistral", attention_dropout=0.5).train()
    state = torch.get_rng_state()
    enable(model)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    model.eval().config.sliding_window = 5
    assert_same_logits(feed(model, exact_cache(model), TOKENS[:, :20], [19, 1]), model(TOKENS[:, :20]).logits)


@pytest.mark.parametrize("model_type", SPECIAL)
class TestEachKindOfLayer:
    def test_compressed_passes_give_the_predictions_of_decoding(self, model_type):
        model, tokens = small_model(model_type, **SPECIAL[model_type]), TOKENS[:1, :140]
        whole, stepped = (enable(model, "int8", hot_tokens=2, exact_prefix=0, dtype="f32") for _ in range(2))
        found = model(tokens, past_key_values=whole, logits_to_keep=17).logits
        model(tokens[:, :124], past_key_values=stepped, logits_to_keep=1)
        assert relative_error(feed(model, stepped, tokens[:, 124:], 1), found[:, 1:]) < 0.01
        assert 1e-5 < worst_error(found, model(tokens).logits[:, -17:]) < 0.05

    def test_files_pickles_and_rows(self, model_type, tmp_path):
        model = small_model(model_type, **SPECIAL[model_type])
        expected, cache, loaded = model(TOKENS[:, :103]).logits[:, 100:], exact_cache(model), exact_cache(model)
        model(TOKENS[:, :100], past_key_values=cache)
        assert_same_logits(feed(model, pickle.loads(pickle.dumps(cache)), TOKENS[:, 100:103], [2, 1]), expected)
        cache.batch_select_indices(torch.tensor([1]))
        cache.save(tmp_path / "file")
        loaded.load(tmp_path / "file")
        assert_same_logits(feed(model, loaded, TOKENS[1:, 100:103], [1, 2]), expected[1:])

    def test_beams(self, model_type):
        model, options = small_model(model_type, **SPECIAL[model_type]), {"num_beams": 2, "max_new_tokens": 5}
        prompt = TOKENS[:1, : 2 * WINDOW - 2]
        assert_same_generation(
            generate(model, prompt, exact_cache(model), **options), generate(model, prompt, **options)
        )


def test_gemma_4_stores_shared_layers_once_and_each_layer_at_its_own_size():
    model = small_model("gemma4_text", **SHARED)
    cache, own = enable(model, "f16"), DynamicCache(config=model.config)
    for each in (cache, own):
        model(TOKENS[:1, :64], past_key_values=each)
    assert cache.formats == [("f16", "f16")] * 2 + [None] * 2
    heads = [layer.keys.shape[1] * layer.keys.shape[3] for layer in own.layers[:2]]
    assert heads[0] != heads[1]
    assert cache.nbytes == 64 * sum(heads) * 2 * 2


def test_llama_4_drops_old_chunks_and_takes_drafts_back_across_their_ends():
    model = small_model("llama4_text", layer_types=["chunked_attention"] * 4)
    cache, sizes = enable(model, "f16"), []
    for tokens in TOKENS[:1, :320].split(4 * WINDOW, dim=1):
        model(tokens, past_key_values=cache)
        sizes.append(cache.nbytes)
    assert sizes[0] == sizes[1]
    with pytest.raises(ValueError, match="chunk of keys that has been dropped"):
        cache.crop(-200)
    cache.crop(-5)
    assert relative_error(feed(model, cache, TOKENS[:1, 315:], [9, 6]), model(TOKENS[:1]).logits[:, 315:]) < 0.01


@pytest.mark.parametrize("head_dim", [100, 6, 576])
def test_any_head_size(head_dim):
    model, tokens = tiny_model(head_dim=head_dim, initializer_range=0.05), TOKENS[:1, :200]
    expected = model(tokens).logits
    assert_same_logits(feed(model, exact_cache(model), tokens, [198, 1, 1]), expected)
    assert relative_error(feed(model, enable(model, "int8", hot_tokens=0), tokens, [198, 1, 1]), expected) < 0.03


def test_larger_heads_are_refused():
    with pytest.raises(ValueError, match="heads of 584, and pages hold up to 576"):
        enable(tiny_model(head_dim=584))


@pytest.mark.parametrize("model_type", ["gpt_neox", "deepseek_v3", "granitemoehybrid"])
def test_a_memory_budget(model_type):
    model = small_model(model_type, max_position_embeddings=512)
    cache = enable(model, memory_budget="600kB", max_tokens=400)
    found = feed(model, cache, TOKENS[:1], [328, 2])[:, -2:]
    assert cache.reserved_bytes <= 600_000
    assert worst_error(found, model(TOKENS[:1]).logits[:, -2:]) < 0.2


class TestLatent:
    def test_decoding_expands_only_the_new_token(self):
        model, expanded = small_model("deepseek_v2"), []
        cache, projection = exact_cache(model), model.model.layers[0].self_attn.kv_b_proj
        model(TOKENS[:1, :100], past_key_values=cache)
        assert [x.shape[1:] for x in cache._batch.rows[0].read(0)] == [(1, 32 + 8)] * 2
        with projection.register_forward_pre_hook(lambda _, inputs: expanded.append(inputs[0].numel() // 32)):
            found = feed(model, cache, TOKENS[:1, 100:103], 1)
        assert expanded == [1, 32, 1, 1]  # A projection with a hook is also asked for its matrix, once.
        assert_same_logits(found, model(TOKENS[:1, :103]).logits[:, 100:])

    @pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
    def test_int4_takes_under_30_percent_of_transformers_latents(self, device):
        sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 1}
        model = small_model("deepseek_v3", num_attention_heads=1, num_key_value_heads=1, **sizes)
        model.to(device, torch.bfloat16)
        cache, own, tokens = enable(model, "int4"), DynamicCache(), random_tokens(1, 6144).to(device)
        model(tokens[:, :64], past_key_values=own)
        model(tokens, past_key_values=cache, logits_to_keep=1)
        assert cache.nbytes < 0.3 * (own.layers[0].keys.nbytes + own.layers[0].values.nbytes) * 6144 / 64

    @NEEDS_CUDA
    def test_generating_on_a_gpu_gives_transformers_logits(self):
        sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 100}
        model, prompt = small_model("deepseek_v3", **sizes).to("cuda", torch.float16), random_tokens(2, 400).cuda()
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 70}
        result = model.generate(prompt, past_key_values=enable(model, "int8"), **options)
        found, want = torch.stack(result.logits, dim=1), model.float()(result.sequences).logits[:, 399:-1]
        assert (found - want).norm() < 0.03 * want.norm()

    @pytest.mark.parametrize("options", [{"values": "int4"}, {"device": "webgpu"}], ids=str)
    def test_values_that_are_stored_apart(self, options):
        model, tokens = small_model("minicpm3", num_hidden_layers=1), TOKENS[:1, :70]
        assert_same_logits(
            feed(model, enable(model, "int8", dtype="f32", **options), tokens, [69, 1]), model(tokens).logits
        )

    def test_an_adapter_on_the_expansion(self):
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(r=4, target_modules=["kv_b_proj"], init_lora_weights=False)
        model = peft.get_peft_model(small_model("deepseek_v3"), lora).eval()
        for scale in (1, 2):
            model.base_model.model.model.layers[0].self_attn.kv_b_proj.scale_layer(scale)
            assert_same_logits(feed(model, exact_cache(model), TOKENS[:, :30], [29, 1]), model(TOKENS[:, :30]).logits)


def llava():
    return small_model("llava", AutoModelForImageTextToText, vision_config={"image_size": 8, "patch_size": 2}), 16


def gemma3():
    changes = {"vision_config": {"image_size": 8, "patch_size": 2}, "mm_tokens_per_image": 16, "sliding_window": 12}
    model = small_model("gemma3", AutoModelForImageTextToText, **changes)
    model.model.multi_modal_projector.mm_input_projection_weight.normal_()
    return model, 16


def gemma4():
    changes = SHARED | {"use_bidirectional_attention": "vision", "sliding_window": 12}
    changes["vision_config"] = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    changes["vision_config"] |= {"num_attention_heads": 4, "num_key_value_heads": 4, "position_embedding_size": 8}
    changes["vision_config"] |= {"patch_size": 2, "pooling_kernel_size": 2}
    return small_model("gemma4", AutoModelForImageTextToText, **changes), 16


def qwen3_vl():
    vision = {"patch_size": 2, "temporal_patch_size": 1, "deepstack_visual_indexes": [0]}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    return small_model("qwen3_vl", AutoModelForImageTextToText, vision_config=vision, rope_parameters=rope), 4


@pytest.mark.parametrize("make", [llava, gemma3, gemma4, qwen3_vl])
class TestPictures:
    PIXELS = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))

    def prompt(self, model, size, pictures, length):
        """The pictures are at columns 3 and 43."""
        tokens = TOKENS[:1, :length].clone()
        for start in (3, 43)[: len(pictures)]:
            tokens[0, start : start + size] = model.config.image_token_id
        options, types = {"pixel_values": self.PIXELS[pictures]}, (tokens == model.config.image_token_id).long()
        if model.config.model_type == "gemma3":
            options["token_type_ids"] = types
        elif model.config.model_type == "gemma4":
            places = torch.cartesian_prod(torch.arange(8), torch.arange(8)).expand(len(pictures), -1, -1)
            options = {
                "pixel_values": options["pixel_values"].view(-1, 16, 12).repeat(1, 4, 1),
                "image_position_ids": places,
            }
            options["mm_token_type_ids"] = types
        elif model.config.model_type == "qwen3_vl":
            grids = torch.tensor([[1, 4, 4]] * len(pictures))
            options = {"pixel_values": options["pixel_values"].view(-1, 12), "image_grid_thw": grids}
            options["mm_token_type_ids"] = types
        return tokens, options

    def test_turns_with_new_and_changed_pictures(self, make):
        model, size = make()
        cache, reused = exact_cache(model), []
        for pictures, length in [([0], 30), ([0, 1], 70), ([0, 2], 70), ([1, 2], 70)]:
            tokens, options = self.prompt(model, size, pictures, length)
            options |= {"max_new_tokens": 3, "suppress_tokens": list(range(250, VOCABULARY))}
            assert_same_generation(generate(model, tokens, cache, **options), generate(model, tokens, **options))
            reused.append(cache.reused_tokens)
        assert reused == [0, 30, 43, 3]

    def test_a_forward_pass_and_then_generate(self, make):
        model, size = make()
        cache, (tokens, options) = exact_cache(model), self.prompt(model, size, [0], 30)
        assert_same_logits(model(tokens, past_key_values=cache, **options).logits, model(tokens, **options).logits)
        tokens, options = self.prompt(model, size, [0, 1], 70)
        options |= {"max_new_tokens": 2, "num_beams": 2, "suppress_tokens": list(range(250, VOCABULARY))}
        assert_same_generation(
            generate(model, tokens, copy.deepcopy(cache), **options), generate(model, tokens, **options)
        )

"""vLLM's features over Longfold's cache.

Most tests take `int8`, whose error is so small that a wrong, stale or missing page stands out.
"""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from engines import (
    MODELS,
    ON_GPU,
    ROUNDING,
    by_own_back_end,
    by_plug_in,
    by_transformers,
    counter,
    divergence,
    divergences,
    engine,
    generate,
    make_model,
    prompt,
    running,
)
from tiny_models import tiny_model
from vllm import LLM
from vllm.lora.request import LoRARequest

from longfold.vllm import CACHE_DTYPES

INT8_BOUND = 2e-3 + ROUNDING

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
with_graphs_too = pytest.mark.parametrize(
    "graphs", [pytest.param(False, id="eager"), pytest.param(True, id="graphs", marks=needs_gpu)]
)


def mixed_traffic(llm):
    """More requests than run at once, in chunks, whose answers cross the ends of pages. Then hits on their prefixes."""
    first = [prompt(tokens, seed) for seed, tokens in enumerate([700, 1, 61, 380, 128, 507])]
    answers = generate(llm, first)
    later = [first[0] + answers[0].tokens + prompt(3, 10), first[0][:520] + prompt(250, 11), first[5]]
    return answers + generate(llm, later, 4)


@with_graphs_too
@pytest.mark.parametrize("name", MODELS)
def test_batches_chunks_and_prefix_hits(checkpoint, name, graphs):
    options = {"dtype": "float16"} if ON_GPU and name == "hybrid" else {}  # Its convolutions are too coarse in bf16.
    with engine(checkpoint(name), "longfold_int8", graphs=graphs, **options) as llm:
        answers = mixed_traffic(llm)
    assert answers[-1].cached_tokens > 0
    assert max(divergences(make_model(name), answers)) < INT8_BOUND


def test_attention_in_chunks(tmp_path):
    """vLLM cuts each row of such a layer into one for each chunk of 256 tokens."""
    shape = {"hidden_size": 128, "head_dim": 64, "intermediate_size_mlp": 128, "num_local_experts": 2}
    layers = {"attention_chunk_size": 256, "no_rope_layers": [1, 0], "moe_layers": [], "interleave_moe_layer_step": 0}
    model = tiny_model("llama4_text", use_qk_norm=False, attn_temperature_tuning=False, **shape, **layers)
    model.save_pretrained(tmp_path)
    with engine(str(tmp_path), "longfold_int8") as llm:
        answers = generate(llm, [prompt(tokens, tokens) for tokens in (700, 254, 380)], 4)
    assert max(divergences(model, answers)) < INT8_BOUND


def test_a_hit_inside_a_block(checkpoint):
    """vLLM then copies the codes of that block into another, which earlier requests have used."""
    options = {"block_size": 256, "prefix_match_unit": 64, "num_gpu_blocks_override": 7, "max_model_len": 256}
    text, answers = prompt(130, 0), []
    with engine(checkpoint("hybrid"), "longfold_int8", **options, **({"dtype": "float16"} if ON_GPU else {})) as llm:
        for tokens in (prompt(200, 1), prompt(200, 2), prompt(200, 3), text, text + prompt(20, 4)):
            answers += generate(llm, [tokens], 2)
    assert answers[-1].cached_tokens == 128
    assert max(divergences(make_model("hybrid"), answers)) < INT8_BOUND


@with_graphs_too
def test_preemption_and_reused_blocks(checkpoint, graphs):
    options = {"block_size": 64, "num_gpu_blocks_override": 17, "max_model_len": 512}
    with engine(checkpoint("plain"), "longfold_int8", graphs=graphs, **options) as llm:
        answers = generate(llm, [prompt(tokens, seed) for seed, tokens in enumerate([252, 380, 378, 315, 190, 440])])
        assert counter(llm, "num_preemptions") > 0
        samples = generate(llm, [prompt(317, 9)], 6, n=3, temperature=1.0, seed=0)
    assert len({tuple(sample.tokens) for sample in samples}) == 3
    assert max(divergences(make_model("plain"), answers + samples)) < INT8_BOUND


@with_graphs_too
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts(checkpoint, method, graphs):
    drafts = {"method": method, "num_speculative_tokens": 3}
    drafts |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2} if method == "ngram" else {"model": checkpoint("plain")}
    # With few tokens to choose from, a lookup is right about as often as it is wrong.
    options = {"allowed_token_ids": [5, 6, 7]} if method == "ngram" else {}
    with engine(checkpoint("plain"), "longfold_int8", graphs=graphs, speculative_config=drafts) as llm:
        answers = generate(llm, [prompt(tokens, tokens) for tokens in (378, 59, 316)], 150 if ON_GPU else 14, **options)
        accepted, drafted = (counter(llm, f"spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft"))
        # A prefix hit reads the codes of the pages that the drafts have been through.
        answers += generate(llm, [answer.prompt + answer.tokens + prompt(200, 1) for answer in answers], 2)
    assert 0 < accepted < drafted if method == "ngram" else accepted > 0.7 * drafted
    assert max(divergences(make_model("plain"), answers)) < INT8_BOUND


@with_graphs_too
def test_first_and_newest_tokens_are_exact(checkpoint, graphs):
    """With two bits, any token that was read from its codes would show."""
    model, text = make_model("plain"), prompt(246, 0)
    with engine(checkpoint("plain"), "longfold_tq2", graphs=graphs, max_num_seqs=2, block_size=64) as llm:
        exact = generate(llm, [text, prompt(100, 1)])
        exact += generate(llm, [prompt(320, 2)], 1)  # A chunk sees all its own tokens exact.
        exact += generate(llm, [exact[0].prompt[:100] + prompt(30, 3), prompt(5, 4)])
        compressed = generate(llm, [prompt(320, 5)])
    assert exact[-2].cached_tokens == 64
    assert max(divergences(model, exact)) < ROUNDING
    assert min(divergences(model, compressed)) > 5 * ROUNDING


@with_graphs_too
@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES if ON_GPU else ["longfold_tq4", "longfold_tq3"])
def test_the_error_is_the_formats(checkpoint, cache_dtype, graphs):
    """On a GPU, vLLM's own back end gives the exact result. The published wheel has none for a CPU."""
    model = make_model("plain")
    with engine(checkpoint("plain"), cache_dtype, graphs=graphs) as llm:
        answers = generate(llm, [prompt(tokens, tokens) for tokens in (650, 500, 380)], 80 if ON_GPU else 10)
    exact = [by_transformers(model, answer) for answer in answers]
    cost = np.mean(list(map(divergence, exact, (by_plug_in(model, CACHE_DTYPES[cache_dtype], x) for x in answers))))
    if ON_GPU:
        exact = by_own_back_end(checkpoint("plain"), answers)
    found = np.mean(list(map(divergence, exact, (answer.logprobs for answer in answers))))
    print(f"{cache_dtype}: {found:.2e} in vLLM, and {cost:.2e} in Transformers")
    assert 0.5 * cost < found < 1.5 * cost + ROUNDING


def save_adapter(folder, model, seed):
    """Saves a LoRA adapter of the keys and values, and adds it to `model`."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, module in model.named_modules():
        if name.endswith(("k_proj", "v_proj")):
            down = torch.randn(8, module.in_features, generator=generator) / 6
            up = torch.randn(module.out_features, 8, generator=generator) / 6
            module.weight.data += up @ down
            weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    folder.mkdir()
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(folder.name, seed, str(folder))


def test_adapters_stay_apart(checkpoint, tmp_path):
    models, text = [make_model("plain") for _ in range(3)], prompt(400, 0)
    adapters = [None, *(save_adapter(tmp_path / f"adapter{seed}", models[seed], seed) for seed in (1, 2))]
    with engine(checkpoint("plain"), "longfold_int8", enable_lora=True, max_loras=2, max_lora_rank=8) as llm:
        first, again = (generate(llm, [text] * 3, 3, lora_request=adapters) for _ in range(2))
    assert [answer.cached_tokens for answer in first + again] == [0] * 3 + [384] * 3
    for model, *answers in zip(models, first, again, strict=True):
        assert max(divergences(model, answers)) < INT8_BOUND
    assert min(divergences(models[0], first[1:])) > 20 * INT8_BOUND


def test_the_pool_is_inside_the_budget(checkpoint):
    """With no `max_num_seqs`, the pool is sized by the budget, and the scheduler admits no more than it serves."""
    budget = (48 << 20) if ON_GPU else (6 << 20)
    with engine(checkpoint("plain"), "longfold_int8", max_num_seqs=None, kv_cache_memory_bytes=budget) as llm:
        config = llm.llm_engine.vllm_config
        requests = config.scheduler_config.max_num_active_seqs
        assert 1 < requests < config.scheduler_config.max_num_seqs
        memories = [layer.impl.memory for layer in config.compilation_config.static_forward_context.values()]
        tensors = [x for memory in memories for x in (memory.pages, memory.exact_pages, memory.workspace.bytes)]
        held = sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())
        answers = generate(llm, [prompt(200 + 7 * seed, seed) for seed in range(2 * requests + 1)], 6)
    assert 0.98 * budget < held <= budget
    assert max(divergences(make_model("plain"), answers)) < INT8_BOUND


@needs_gpu
def test_default_options(checkpoint):
    """vLLM then compiles the model, captures graphs in pieces too, and measures what memory is left for the cache."""
    options = {"skip_tokenizer_init": True, "max_logprobs": -1, "dtype": "bfloat16"}
    with running(LLM(checkpoint("plain"), kv_cache_dtype="longfold_int8", **options)) as llm:
        answers = mixed_traffic(llm)
    assert max(divergences(make_model("plain"), answers)) < INT8_BOUND


@pytest.mark.skipif(ON_GPU, reason="the default options compile the model there")
def test_a_compiled_model(checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # The traced graph then runs as it is, which saves a minute of Inductor.
    traced = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    options = {"enforce_eager": False, "kernel_config": {"enable_jit_warmup": False}}  # It needs vLLM's CPU library.
    with engine(checkpoint("plain"), "longfold_int8", **options) as llm:
        answers = generate(llm, [prompt(380, 0), prompt(61, 1)], 5)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > traced
    assert max(divergences(make_model("plain"), answers)) < INT8_BOUND


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_ranks(checkpoint, kind):
    options = {f"{kind}_parallel_size": 2, "distributed_executor_backend": "mp"}
    with engine(checkpoint("sinks"), "longfold_int8", **options) as llm:
        answers = mixed_traffic(llm)
    assert max(divergences(make_model("sinks"), answers)) < INT8_BOUND

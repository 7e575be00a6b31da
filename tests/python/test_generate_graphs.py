"""When `generate` replays its steps, and that it changes no result. On the CPU a stand-in takes the graph's place."""

import collections
import copy
import functools
import gc
import threading
from contextlib import contextmanager, nullcontext

import graph_stand_in
import pytest
import torch
from architecture_sweep import small_model
from cuda_support import NEEDS_CUDA, error
from plug_in_support import assert_same_generation, generate, left_padding
from tiny_models import ARCHITECTURES, HYBRIDS, random_tokens, tiny_model

import longfold as lf
from longfold.transformers import _graphs, enable

pytestmark = pytest.mark.filterwarnings("error:generate goes on more slowly")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request, monkeypatch):
    if request.param == "cpu":
        graph_stand_in.install(monkeypatch)
    return request.param


@pytest.fixture
def counts(monkeypatch):
    """Of the captures that were tried, and of the replays."""
    found = collections.Counter()

    def count(name, method):
        original = getattr(_graphs._Graph, method)
        monkeypatch.setattr(_graphs._Graph, method, lambda *given: (found.update([name]), original(*given))[1])

    count("captures", "__init__")
    count("replays", "replay")
    return found


def model_on(device, architecture="llama", **options):
    model = tiny_model(architecture, **options).to(device)
    if device == "cpu" and any(name.endswith("experts") for name, _ in model.named_modules()):
        model.set_experts_implementation("batched_mm")  # As Transformers does under a capture.
    return model


def exact_cache(model, **options):
    """Nothing is compressed or rounded, so any difference from Transformers is the plug-in's fault."""
    return enable(model, "int4", dtype="f32", hot_tokens=1024, device=str(model.device), **options)


def without_graphs(model, prompt, **options):
    return generate(model, prompt, exact_cache(model, cuda_graphs=False), **options)


def forced_logits(model, cache, text, prompt_tokens, mask=None):
    """The logits of each step, [steps, rows, vocabulary], of a generation that is made to follow `text`."""

    def force(so_far, scores):
        return torch.full_like(scores, -1e9).scatter(1, text[:, so_far.shape[1], None], 0.0)

    options = {"max_new_tokens": text.shape[1] - prompt_tokens, "logits_processor": [force]}
    return torch.stack(generate(model, text[:, :prompt_tokens], cache, mask, **options).logits)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *HYBRIDS])
def test_steps_are_replayed_by_default(device, counts, architecture):
    model, prompt = model_on(device, architecture), (random_tokens(3, 70) % 250).to(device)
    options = {"mask": left_padding([0, 37, 69], 70).to(device), "output_hidden_states": True, "max_new_tokens": 7}
    own, expected = generate(model, prompt, **options), without_graphs(model, prompt, **options)
    found = generate(model, prompt, exact_cache(model), **options)
    assert_same_generation(found, expected)
    assert error(torch.stack(found.logits), torch.stack(own.logits)) < 2e-3  # A GPU's delta rule rounds its products.
    assert counts == {"captures": 1, "replays": 4}
    for got, want in zip(found.hidden_states[1:], expected.hidden_states[1:], strict=True):
        assert error(torch.stack(got), torch.stack(want)) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "changes", "replays"),
    [
        ("gpt_neox", {}, 4),
        ("gemma4_text", {}, 4),
        ("minicpm3", {}, 4),
        ("lfm2", {}, 4),
        ("falcon_h1", {}, 4),
        ("gemma4_text", {"num_kv_shared_layers": 2}, 0),
        ("llama4_text", {}, 0),
        ("llama4_text", {"layer_types": ["full_attention"] * 4}, 0),  # It scales queries by the cache's length.
    ],
)
def test_other_kinds_of_layers_are_replayed_or_run_as_usual(device, counts, model_type, changes, replays):
    model, prompt = small_model(model_type, **changes).to(device), (random_tokens(2, 38) % 250).to(device)
    options = {"mask": left_padding([0, 9], 38).to(device), "max_new_tokens": 7}
    assert_same_generation(
        generate(model, prompt, exact_cache(model), **options), without_graphs(model, prompt, **options)
    )
    assert (counts["captures"], counts["replays"]) == (bool(replays), replays)


@pytest.mark.parametrize(
    ("graphs", "new_tokens", "replays"), [(None, 3, 0), (None, 4, 1), (True, 3, 1), (False, 12, 0)]
)
def test_the_option_and_the_length_decide(device, counts, graphs, new_tokens, replays):
    model, prompt = model_on(device), random_tokens(1, 20).to(device)
    found = generate(model, prompt, exact_cache(model, cuda_graphs=graphs), max_new_tokens=new_tokens)
    assert_same_generation(found, generate(model, prompt, max_new_tokens=new_tokens))
    assert counts["replays"] == replays


def test_one_capture_outlasts_its_room_and_its_steps_are_measured(device, counts, monkeypatch):
    monkeypatch.setattr(_graphs, "_RESERVED_TOKENS", 0)
    monkeypatch.setattr(_graphs, "_LEAST_RESERVED_STEPS", 7)
    model, text = model_on(device), random_tokens(2, 100).to(device)
    options = {"dtype": "f32", "hot_tokens": 8, "exact_prefix": 0, "device": device}
    plain, graphed = (enable(model, "int8", cuda_graphs=graphs, **options) for graphs in (False, None))
    assert error(forced_logits(model, graphed, text, 40), forced_logits(model, plain, text, 40)) < 1e-3
    assert counts == {"captures": 1, "replays": 57}  # But for the prompt, and two steps before.
    assert graphed.errors == pytest.approx(plain.errors, rel=0.02)
    assert min(graphed.errors) > 0
    assert (graphed.get_seq_length(), graphed.nbytes) == (99, plain.nbytes)


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}], ids=str
)
def test_two_turns(device, counts, options):
    model = model_on(device)
    original, cache = copy.deepcopy(model), exact_cache(model)
    conversation = torch.empty(1, 0, dtype=torch.long, device=device)
    for turn, mode in enumerate([torch.inference_mode, torch.no_grad]):
        conversation = torch.cat([conversation, random_tokens(1, 40, seed=turn).to(device) % 5], dim=1)
        expected = generate(original, conversation, **({} if "prompt_lookup_num_tokens" in options else options))
        with mode():
            assert_same_generation(generate(model, conversation, cache, **options), expected)
        conversation = expected.sequences
    assert counts["captures"] == (2 if set(options) <= {"do_sample"} else 0)


def test_a_copy_taken_between_replays_keeps_its_states(device, counts):
    model, prompt = model_on(device, "qwen3.5"), random_tokens(1, 30).to(device)
    expected, cache, copies = without_graphs(model, prompt), exact_cache(model), []

    def copy_at_the_sixth_step(so_far, scores):
        if so_far.shape[1] == 36:
            copies.append(copy.deepcopy(cache))
        return scores

    assert_same_generation(generate(model, prompt, cache, logits_processor=[copy_at_the_sixth_step]), expected)
    assert counts == {"captures": 1, "replays": 9}
    found = generate(model, expected.sequences[:, :37], copies[0], max_new_tokens=5)
    assert error(torch.stack(found.logits), torch.stack(expected.logits[7:])) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_a_replayed_step_that_fails_leaves_the_cache_as_it_was(device, counts, architecture):
    model, prompt = model_on(device, architecture), random_tokens(1, 30).to(device)
    expected, cache = without_graphs(model, prompt), exact_cache(model)
    weight = model.model.layers[1].self_attn.k_proj.weight.data
    saved = weight.clone()

    def spoil_the_sixth_step(so_far, scores):
        if so_far.shape[1] == 35:
            weight[0] = float("inf")
        return scores

    with pytest.raises(ValueError, match=r"NaN|nan|inf"):
        generate(model, prompt, cache, logits_processor=[spoil_the_sixth_step])
    assert (cache.get_seq_length(), counts["replays"]) == (35, 4)
    weight.copy_(saved)
    found = generate(model, expected.sequences[:, :36], cache, max_new_tokens=6)
    assert error(torch.stack(found.logits), torch.stack(expected.logits[6:])) < 1e-4


def add_hook(module, note):
    return module.register_forward_hook(note)


def add_pre_hook(module, note):
    return module.register_forward_pre_hook(note)


def add_global_hook(module, note):
    return torch.nn.modules.module.register_module_forward_hook(lambda each, *_: note() if each is module else None)


def replace_forward(module, note):
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda x: note() or forward(x))
    return nullcontext()


def replace_class(module, note):
    base = type(module)
    module.__class__ = type("Watched", (base,), {"forward": lambda self, x: note() or base.forward(self, x)})
    return nullcontext()


@pytest.mark.parametrize("watch", [add_hook, add_pre_hook, add_global_hook, replace_forward, replace_class])
def test_the_callers_python_runs_at_every_step(device, counts, watch):
    model, calls = model_on(device), []
    cache = exact_cache(model)
    with watch(model.model.layers[1].mlp, lambda *_: calls.append(None)):
        generate(model, random_tokens(1, 20).to(device), cache)
    assert (len(calls), counts["captures"]) == (12, 0)


def test_hooks_around_the_decoder_run_beside_replays_and_a_late_one_within_it_ends_them(device, counts):
    model, outer, inner = model_on(device), [], []
    cache = exact_cache(model)
    for module in (model.model, model.lm_head):
        module.register_forward_hook(lambda *_: outer.append(None))

    def hook_before_the_seventh_step(so_far, scores):
        if so_far.shape[1] == 26:
            model.model.norm.register_forward_hook(lambda *_: inner.append(None))
        return scores

    generate(model, random_tokens(1, 20).to(device), cache, logits_processor=[hook_before_the_seventh_step])
    assert (len(outer), len(inner), counts["replays"]) == (24, 5, 4)


@pytest.mark.parametrize(
    ("architecture", "config", "options"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 24}, {}),
        ("llama", {}, {"dtype": "f16"}),
        ("llama", {}, {"values": "basis-tq4"}),
        ("gpt-oss", {"experts_implementation": "eager"}, {}),
    ],
    ids=["dynamic RoPE", "another type", "basis", "looping experts"],
)
def test_what_cannot_be_captured_runs_as_usual(device, counts, architecture, config, options):
    def generation(graphs):
        model = tiny_model(architecture, **config).to(device)
        if "experts_implementation" in config:
            model.set_experts_implementation("eager")
        cache = enable(model, cuda_graphs=graphs, device=device, **({"dtype": "f32"} | options))
        return generate(model, random_tokens(1, 20).to(device), cache)

    assert_same_generation(generation(None), generation(False))
    assert not counts


def test_autocast_to_another_type_runs_as_usual_or_is_refused_before_the_prompt_is_read(device, counts):
    model, prompt = model_on(device), random_tokens(1, 5).to(device)
    insisting = exact_cache(model, cuda_graphs=True)
    with torch.autocast(device):
        assert generate(model, prompt, exact_cache(model)).sequences.shape == (1, 17)
        with pytest.raises(ValueError, match="does not serve autocast"):
            generate(model, prompt, insisting)
    assert (insisting.get_seq_length(), counts) == (0, {})


@contextmanager
def waiting_thread(run):
    """Another thread, which stays within `run` for as long as the block lasts."""
    has_begun, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=run, args=[lambda *_: (has_begun.set(), may_end.wait(60), None)[-1]])
    thread.start()
    assert has_begun.wait(60)
    try:
        yield
    finally:
        may_end.set()
        thread.join()


def test_nothing_is_captured_while_another_thread_runs_a_model(device, counts):
    model, other, prompt = model_on(device), torch.nn.Identity(), random_tokens(1, 20).to(device)
    with waiting_thread(lambda wait: (other.register_forward_hook(wait), other(prompt))):
        generate(model, prompt, exact_cache(model))
    assert not counts
    with waiting_thread(lambda wait: wait()):
        generate(model, prompt, exact_cache(model))
    assert counts == {"captures": 1, "replays": 9}


def test_a_lack_of_room_to_reserve_is_survived(device, counts, monkeypatch):
    model, prompt = model_on(device), random_tokens(1, 20).to(device)
    reserve, answers = lf.Sequence.reserve, iter([4])

    def reserve_once(row, steps):
        if steps and not next(answers, None):
            raise MemoryError("the GPU is full")
        reserve(row, steps)

    monkeypatch.setattr(_graphs, "_RESERVED_TOKENS", 0)
    monkeypatch.setattr(_graphs, "_LEAST_RESERVED_STEPS", 4)
    monkeypatch.setattr(lf.Sequence, "reserve", reserve_once)
    with pytest.warns(RuntimeWarning, match="the GPU is full"):
        assert_same_generation(generate(model, prompt, exact_cache(model)), generate(model, prompt))
    assert counts["replays"] == 4


@NEEDS_CUDA
@pytest.mark.parametrize(
    ("architecture", "head_dim", "dtype"),
    [
        ("llama", 128, torch.float16),
        ("llama", 128, torch.bfloat16),
        ("gemma2", 64, torch.float16),
        ("gpt-oss", 64, torch.float16),
        ("gpt-oss", 64, torch.bfloat16),
        ("qwen3.5", 128, torch.float16),
        ("qwen3-next", 128, torch.bfloat16),
    ],
    ids=str,
)
def test_replays_over_compressed_pages_agree_with_transformers(counts, architecture, head_dim, dtype):
    """The reference is Transformers' attention in float32, and the yardstick its own error in the model's type."""
    options = {"head_dim": head_dim, "initializer_range": 0.08, "max_position_embeddings": 2048}
    model, text = tiny_model(architecture, **options).to("cuda", dtype), random_tokens(2, 1000).cuda()
    mask = left_padding([0, 77], 700).cuda()
    kernels = lf.PagedKernels(2, head_dim, keys="int8", values="int8", dtype=dtype, device="cuda")
    assert kernels.kernel(heads=4, queries=1, dtype=dtype) == "decode"

    def logits(cache, model=model):
        return forced_logits(model, cache, text, 700, mask)

    expected = logits(None, copy.deepcopy(model).float())
    rounding = error(logits(None), expected)
    sizes = {}
    for name, loss in [("f16" if dtype == torch.float16 else "bf16", 0), ("int8", 0.004), ("int4", 0.05)]:
        counts.clear()
        plain, graphed = enable(model, name, cuda_graphs=False), enable(model, name)
        found = logits(graphed)
        assert counts == {"captures": 1, "replays": 297}
        assert error(found, expected) < 2 * rounding + loss, name
        assert error(found, logits(plain)) < 2 * rounding + loss / 10, name
        assert graphed.nbytes == plain.nbytes
        sizes[name] = graphed.nbytes
    assert sizes["int4"] < sizes["int8"] < max(sizes.values())


@NEEDS_CUDA
def test_call_after_call_takes_no_more_memory():
    model, prompt = tiny_model(head_dim=64).to("cuda", torch.float16), random_tokens(2, 20).cuda()
    reserved = []
    for _ in range(12):
        generate(model, prompt, enable(model))
        gc.collect()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[3]


@pytest.mark.parametrize("has_company", [False, True], ids=["alone", "beside a thread"])
def test_a_capture_that_fails_is_survived(device, counts, monkeypatch, has_company):
    """Beside another thread, the wait reaches CUDA, which voids the capture."""
    model, prompt = model_on(device, "qwen3.5"), random_tokens(2, 20).to(device)
    expected, silu = without_graphs(model, prompt, do_sample=True), torch.nn.functional.silu

    def silu_that_waits(x, **options):
        if x.shape[1:] == (1, 96):  # In a step's first MLP, by when a linear layer has changed its states.
            x.sum().item()
        return silu(x, **options)

    with monkeypatch.context() as patch, waiting_thread(lambda wait: wait()) if has_company else nullcontext():
        patch.setattr(torch.nn.functional, "silu", silu_that_waits)
        with pytest.warns(RuntimeWarning, match="without a CUDA graph"):
            assert_same_generation(generate(model, prompt, exact_cache(model), do_sample=True), expected)
        cache = exact_cache(model, cuda_graphs=True)
        with pytest.raises(RuntimeError):
            generate(model, prompt, cache, do_sample=True)
    assert (cache.get_seq_length(), counts) == (21, {"captures": 2})
    found = generate(model, expected.sequences[:, :22], cache, max_new_tokens=4)
    assert error(found.logits[0], expected.logits[2]) < 1e-4
    assert counts["replays"] == 3

"""Steps in CUDA graphs, captured by the caller or by the Transformers plug-in. These tests need an NVIDIA GPU."""

import copy

import pytest
import torch
from cuda_support import NEEDS_CUDA, SLOW_CYCLES, error, normal
from plug_in_support import assert_same_generation, generate, left_padding
from tiny_models import ARCHITECTURES, random_tokens, tiny_model

import longfold as lf
from longfold.transformers import enable

pytestmark = NEEDS_CUDA


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_only_a_reserved_step_can_be_captured():
    q, k, v = normal(1, 12, 128).split([8, 2, 2], dim=1)
    sequence = lf.Cache(1, 2, 128).sequence()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="reserve"):
        sequence.step(0, q, k, v)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(lf.DeviceError, match="only step"):
        sequence.append(0, k, v)
    assert sequence.length() == 0
    assert error(sequence.step(0, q, k, v), v.repeat_interleave(4, dim=1)) < 1e-6


@pytest.mark.parametrize(
    ("keys", "values", "window", "group"),
    [("int4", "int4", None, 4), ("f16", "f16", None, 16), ("f16", "tq3", None, 1), ("int8", "tq4", 200, 4)],
)
def test_a_captured_step_replays_for_300_tokens(keys, values, window, group):
    cache = lf.Cache(1, 2, 128, keys=keys, values=values, window=window)
    replayed = [cache.sequence() for _ in range(3)]
    for sequence, length in zip(replayed, (5000, 0, 190), strict=True):
        sequence.append(0, *normal(length, 4, 128).chunk(2, dim=1))
        sequence.reserve(300)
    eager = [sequence.fork() for sequence in replayed]
    tokens = normal(300, 3, 2 * group + 4, 128)
    inputs = tokens[0].clone()
    q, k, v = inputs.split([2 * group, 2, 2], dim=1)
    out = cache.step(0, [sequence.fork() for sequence in eager], q, k, v)  # It is freed during the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cache.step(0, replayed, q, k, v)
    for token in tokens:
        inputs.copy_(token)
        graph.replay()
        assert error(out, cache.step(0, eager, q, k, v)) < 2e-3
    cache.check()
    for got, want in zip(replayed, eager, strict=True):
        assert all((a == b).all() for a, b in zip(got.read(0), want.read(0), strict=True))

    graph.replay()
    with pytest.raises(ValueError, match="no reserved room"):
        cache.check()
    assert [sequence.length() for sequence in replayed] == [5300, 300, 490]


def test_check_waits_for_replays_on_any_stream():
    q, k, v = normal(1, 12, 128).split([8, 2, 2], dim=1)
    sequence, graph = lf.Cache(1, 2, 128).sequence(), torch.cuda.CUDAGraph()
    sequence.reserve(1)
    with torch.cuda.graph(graph):
        sequence.step(0, q, k, v)
    k.fill_(float("nan"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        graph.replay()
    with pytest.raises(ValueError, match="held NaN"):
        sequence.cache.check()


def graphed_cache(model):
    """Nothing is compressed or rounded, so any difference from Transformers is the plug-in's fault."""
    return enable(model, "int4", dtype="f32", hot_tokens=1024, cuda_graphs=True)


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize(
    "architecture", [name for name in ARCHITECTURES if name not in ("gpt-oss", "gemma3-multimodal")]
)
def test_generate_replays_its_steps(architecture):
    model, prompt = tiny_model(architecture).cuda(), random_tokens(3, 70).cuda()
    mask = left_padding([0, 37, 69], 70).cuda()
    expected = generate(model, prompt, mask=mask, output_hidden_states=True)
    embeddings = count_calls(model.get_input_embeddings())
    found = generate(model, prompt, graphed_cache(model), mask, output_hidden_states=True)
    assert_same_generation(found, expected)
    assert len(embeddings) == 2  # The prompt, and the capture.
    for got, want in zip(found.hidden_states[1:], expected.hidden_states[1:], strict=True):
        assert error(torch.stack(got), torch.stack(want)) < 1e-4


def test_a_first_forward_pass_of_one_token_is_not_captured():
    model, prompt = tiny_model().cuda(), random_tokens(1, 1).cuda()
    expected, embeddings = generate(model, prompt), count_calls(model.get_input_embeddings())
    assert_same_generation(generate(model, prompt, graphed_cache(model)), expected)
    assert len(embeddings) == 2


def test_autocast_is_refused_before_the_prompt_is_read():
    model = tiny_model().cuda()
    cache = graphed_cache(model)
    with torch.autocast("cuda"), pytest.raises(ValueError, match="does not serve autocast"):
        generate(model, random_tokens(1, 5).cuda(), cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_long_generation_compresses_and_leaves_nothing_reserved(dtype):
    """It outlasts two graphs, and passes the step at which the errors are measured."""
    model, prompt = tiny_model(head_dim=64).to("cuda", dtype), random_tokens(2, 100).cuda()
    text = random_tokens(2, 700, seed=1)

    def generate_text(cache):
        def only_the_text(row, so_far):
            return [int(text[row, len(so_far)])]

        options = {"max_new_tokens": 600, "prefix_allowed_tokens_fn": only_the_text}
        return torch.stack(generate(model, prompt, cache, **options).logits)

    plain, graphed = enable(model, "int8"), enable(model, "int8", cuda_graphs=True)
    assert error(generate_text(graphed), generate_text(plain)) < (2e-3 if dtype == torch.float16 else 1e-2)
    assert graphed.errors == pytest.approx(plain.errors, rel=0.1)
    assert (graphed.get_seq_length(), graphed.nbytes) == (699, plain.nbytes)


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}], ids=str
)
def test_two_turns_with_graphs(options):
    model = tiny_model().cuda()
    original, cache = copy.deepcopy(model), graphed_cache(model)
    conversation = torch.empty(1, 0, dtype=torch.long, device="cuda")
    for turn in range(2):
        conversation = torch.cat([conversation, random_tokens(1, 40, seed=turn).cuda() % 5], dim=1)
        expected = generate(original, conversation, **({} if "prompt_lookup_num_tokens" in options else options))
        assert_same_generation(generate(model, conversation, cache, **options), expected)
        conversation = expected.sequences


def test_a_replayed_step_that_fails_leaves_the_cache_as_it_was():
    model, prompt = tiny_model().cuda(), random_tokens(1, 30).cuda()
    expected, cache = generate(model, prompt), graphed_cache(model)
    weight = model.model.layers[1].self_attn.k_proj.weight.data
    saved = weight.clone()

    def spoil_the_sixth_step(so_far, scores):
        if so_far.shape[1] == 35:
            weight[0] = float("inf")
        return scores

    with pytest.raises(ValueError, match="held NaN, inf"):
        generate(model, prompt, cache, logits_processor=[spoil_the_sixth_step])
    assert cache.get_seq_length() == 35
    weight.copy_(saved)
    found = generate(model, expected.sequences[:, :36], cache, max_new_tokens=6)
    assert found.sequences.tolist() == expected.sequences.tolist()

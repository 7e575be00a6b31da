"""The PyTorch operators: opcheck, torch.compile, and on a GPU captured graphs."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from cuda_support import NEEDS_CUDA, error
from paged_support import FORMAT_BOUNDS, HEADS, HISTORY, Engine

import longfold as lf
import longfold.ops

DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


def compiled(function, device, **options):
    """Inductor takes long on a CPU, and adds nothing there but calls of the same operators."""
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


def normal(device, *shape, dtype=torch.float16):
    return torch.randn(shape, device=device).to(dtype)


def assert_passes_opcheck(operator, *arguments):
    assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["int4", "f16"])
def test_opcheck_of_the_paged_operators(device, name):
    engine = Engine(device, torch.float16, name, row_pages=2, tokens=80)
    engine.plan([70, 0, 4, 1])
    engine.step()
    batch, results = (engine.kernels.spec, *engine.batch), (engine.out, engine.workspace)
    options = (engine.lse, normal(device, HEADS), 0.1, 5.0, 30, 70) if name == "int4" else (None,) * 6
    assert_passes_opcheck(torch.ops.longfold.paged_store, *batch, engine.k.clone(), engine.v.clone())
    assert_passes_opcheck(torch.ops.longfold.paged_encode, *batch)
    assert_passes_opcheck(torch.ops.longfold.paged_attend, *batch, engine.q, *results, *options)


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck_of_attention_and_merge(device):
    q, k, v = normal(device, 2, 5, 4, 64), normal(device, 2, 9, 2, 64), normal(device, 2, 9, 2, 33)
    options = ("bshd", True, None, 4, None, "auto")
    plain = (None, None, None, [None] * 5)
    assert_passes_opcheck(torch.ops.longfold.attention, q, k, v, *plain, *options, False)
    extras = (normal(device, 5, 9) > 0, normal(device, 4), torch.tensor([9, 6]), [torch.ones(64), *[None] * 4])
    assert_passes_opcheck(torch.ops.longfold.attention_uncaptured, q, k, v, *extras, *options, True)
    out, lse = lf.attention(q, k, v, layout="bshd", return_lse=True)
    assert_passes_opcheck(torch.ops.longfold.merge, [out, 2 * out], [lse, lse + 1], "auto")


@pytest.mark.parametrize(
    ("device", "mode"),
    [("cpu", None), *(pytest.param("cuda", mode, marks=NEEDS_CUDA) for mode in (None, "reduce-overhead"))],
)
def test_a_compiled_paged_step_writes_in_place(device, mode):
    engine = Engine(device, torch.float16, "int8", dim=128)
    engine.q, engine.k, engine.v = (x.clone() for x in (engine.q, engine.k, engine.v))
    for tensor in (*engine.batch, engine.out, engine.lse, engine.workspace):
        torch._dynamo.mark_static_address(tensor)
    step = compiled(engine.step, device, mode=mode)
    for index, (leaving, counts) in enumerate(HISTORY):
        for row in leaving:
            engine.leave(row)
        engine.plan(counts)
        engine.q, engine.k, engine.v = (x.clone() for x in engine.qkv.split([HEADS, 2, 2], dim=1))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            step(window=150, scale=0.1)
        engine.check(2e-3, FORMAT_BOUNDS["int8"], window=150, scale=0.1)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def in_two_parts(q, k, v, sinks):
    first = lf.attention(q, k[:, :, :100], v[:, :, :100], sink_logits=sinks, return_lse=True)
    second = lf.attention(q, k[:, :, 100:], v[:, :, 100:], causal=True, return_lse=True)
    return lf.merge([first[0], second[0]], torch.stack([first[1], second[1]]))[0]


def in_float64(q, k, v, sinks):
    q, k, v = q.double(), k.double().repeat_interleave(4, dim=1), v.double().repeat_interleave(4, dim=1)
    is_seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])
    scores = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(~is_seen, -torch.inf)
    scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    return scores.softmax(dim=3)[..., :-1] @ v


def attention_inputs(device, queries, keys=300):
    shapes = (2, 8, queries, 128), (2, 2, keys, 128), (2, 2, keys, 128), (8,)
    return [normal(device, *shape) for shape in shapes]


@pytest.mark.parametrize("device", DEVICES)
def test_attention_and_merge_compile_once_for_any_length(device):
    function = compiled(in_two_parts, device, dynamic=True)
    for stance, queries, keys in [("default", 5, 300), ("fail_on_recompile", 40, 177)]:
        inputs = attention_inputs(device, queries, keys)
        inputs[0].requires_grad_()
        with torch.compiler.set_stance(stance):
            found = function(*inputs)
        assert not found.requires_grad
        assert error(found, in_float64(*inputs).detach()) < 2e-3


@pytest.mark.parametrize("device", DEVICES)
def test_numbers_and_lists_may_be_given_under_compilation(device):
    def attend(q, k, v, mask):
        options = {"kv_lengths": [300, 120], "sink_logits": [0.5] * 8, "k_scale": 0.5, "q_bias": 1}
        return lf.attention(q, k, v, mask=mask, window=200, softcap=4, device=device, **options)

    q, k, v, _ = attention_inputs(device, 3)
    mask = normal(device, 3, 300) > 0
    assert (
        error(torch.compile(attend, fullgraph=True, backend="aot_eager")(q, k, v, mask), attend(q, k, v, mask)) < 1e-6
    )


def test_numpy_scalars_may_be_given_under_compilation():
    engine, (q, k, v, _) = Engine("cpu", torch.float32, "f16"), attention_inputs("cpu", 3)
    engine.plan([70, 0, 4, 1])
    step, attention = compiled(engine.step, "cpu"), compiled(lf.attention, "cpu")
    for dim in (64, 16):
        options = {"scale": 1 / np.sqrt(dim), "softcap": np.sqrt(dim), "window": np.int64(dim)}
        options["sink_logits"] = np.ones(HEADS, np.float32)
        step(**options, max_queries=np.int64(70))
        engine.check(2e-3, 2e-3, **options | {"sink_logits": torch.ones(HEADS)})
        assert torch.equal(attention(q, k, v, causal=True, **options), lf.attention(q, k, v, causal=True, **options))


def test_an_exported_program_that_takes_a_batch_is_saved_and_loaded():
    engine = Engine("cpu", torch.float32, "int8")

    class Layer(torch.nn.Module):
        def forward(self, batch, k, v):
            engine.kernels.store(batch, k, v)

    file, tokens = io.BytesIO(), (engine.k, engine.v)
    torch.export.save(torch.export.export(Layer(), (engine.batch, *tokens)), file)
    file.seek(0)
    engine.plan([70, 0, 4, 1])
    torch.export.load(file).module()(engine.batch, *tokens)
    engine.kernels.attend(engine.batch, engine.q, engine.out, engine.workspace, lse=engine.lse)
    engine.check(2e-3, 2e-3)


def test_a_first_call_may_be_compiled_and_eager_calls_use_no_operator():
    script = """if True:
        import sys, longfold as lf
        lf.PagedKernels(1, 8, device="cpu")
        assert "torch" not in sys.modules
        import torch
        x = torch.randn(1, 2, 3, 8)
        expected = lf.attention(x, x, x)
        assert "longfold.ops" not in sys.modules
        assert torch.equal(torch.compile(lf.attention, fullgraph=True, backend="eager")(x, x, x), expected)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def delta_inputs(tokens):
    q, k, v = (normal("cuda", 1, tokens, 4, 128, dtype=torch.bfloat16) for _ in range(3))
    g, beta = -torch.rand(1, tokens, 4, device="cuda") / 8, torch.rand(1, tokens, 4, device="cuda")
    return [q, k, v, g, beta, normal("cuda", 1, 4, 128, 128, dtype=torch.float32)]


def delta_rule(q, k, v, g, beta, state, **options):
    out, state = lf.gated_delta_rule(
        q, k, v, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True, **options
    )
    return torch.cat([out.flatten().float(), state.flatten()])


def on_the_reference(*inputs, **options):
    return delta_rule(*(x if x is None else x.cpu() for x in inputs), device="reference", **options).cuda()


CASES = {
    "decode": (in_two_parts, in_float64, lambda: attention_inputs("cuda", 1), 2e-3),
    "prefill": (in_two_parts, in_float64, lambda: attention_inputs("cuda", 150), 2e-3),
    "a delta step": (delta_rule, on_the_reference, lambda: delta_inputs(1), 1e-2),
    "delta chunks": (delta_rule, on_the_reference, lambda: delta_inputs(200), 1e-2),
}


@NEEDS_CUDA
@pytest.mark.parametrize("case", CASES)
def test_a_captured_call_follows_its_inputs(case):
    function, reference, make_inputs, bound = CASES[case]
    inputs, graph = make_inputs(), torch.cuda.CUDAGraph()
    function(*inputs)
    with torch.cuda.graph(graph):
        out = function(*inputs)
    for _ in range(3):
        for tensor, new in zip(inputs, make_inputs(), strict=True):
            tensor.copy_(new)
        function(*make_inputs())  # An ordinary call between replays must not disturb them.
        graph.replay()
        assert error(out, reference(*inputs)) < bound


@NEEDS_CUDA
@pytest.mark.parametrize("case", CASES)
def test_reduce_overhead(case):
    function, reference, make_inputs, bound = CASES[case]
    function = compiled(function, "cuda", mode="reduce-overhead")
    for _ in range(4):  # It warms up, captures, and then replays.
        inputs = make_inputs()
        assert error(function(*inputs), reference(*inputs)) < bound
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@NEEDS_CUDA
def test_training_under_reduce_overhead():
    def gradients(function, inputs):
        leaves = [x.clone().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves).square().sum(), leaves)

    function = compiled(delta_rule, "cuda", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = delta_inputs(100)
        for got, want in zip(gradients(function, inputs), gradients(on_the_reference, inputs), strict=True):
            assert error(got, want) < 2e-2


@NEEDS_CUDA
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_what_the_host_reads_is_not_frozen_by_reduce_overhead(place):
    def both(inputs, q, k, v, starts, lengths):
        return delta_rule(*inputs, None, cu_seqlens=starts), lf.attention(q, k, v, kv_lengths=lengths) + 1

    function = compiled(both, "cuda", mode="reduce-overhead")
    for cut in (10, 30, 50, 70, 90):
        tables = torch.tensor([0, cut, 100], device=place), torch.tensor([cut, 300], device=place)
        arguments = delta_inputs(100)[:-1], *attention_inputs("cuda", 1)[:-1], *tables
        for got, want in zip(function(*arguments), both(*arguments), strict=True):
            assert error(got, want) < 1e-3

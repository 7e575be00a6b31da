"""The Python front of the gated delta rule, against a float64 recurrence under PyTorch's autograd."""

import ml_dtypes
import numpy as np
import pytest
import torch
from array_kinds import KINDS, as_kind, describe, normal, relative_error
from kernel_bounds import KERNEL_BOUNDS
from test_environments import run_python
from torch._subclasses import FakeTensorMode

import longfold as lf
from longfold._bench import memory

NAMES = ("q", "k", "v", "g", "beta", "initial_state")
OPTIONS = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}


def arrays(batch=2, tokens=70, sequences=None):
    """Inputs that every float type holds exactly: 4 heads on 2, with keys of 16 and values of 24."""
    return {
        "q": normal(batch, tokens, 2, 16, seed=1),
        "k": normal(batch, tokens, 2, 16, seed=2),
        "v": normal(batch, tokens, 4, 24, seed=3),
        "g": -abs(normal(batch, tokens, 4, seed=4)) / 16,
        "beta": np.minimum(abs(normal(batch, tokens, 4, seed=5)), 1),
        "initial_state": normal(sequences or batch, 4, 16, 24, seed=6),
    }


def leaves(inputs, dtype=torch.float32):
    return {name: torch.tensor(x, dtype=dtype, requires_grad=True) for name, x in inputs.items()}


def recurrence(q, k, v, g, beta, initial_state=None, scale=None, cu_seqlens=None, normalise=True):
    if normalise:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    starts = cu_seqlens or [0, q.shape[1]]
    if initial_state is None:
        initial_state = v.new_zeros(len(q) * (len(starts) - 1), v.shape[2], k.shape[3], v.shape[3])
    outs, states = [], []
    for index in range(len(starts) - 1):
        state = initial_state.split(len(q))[index]
        for t in range(starts[index], starts[index + 1]):
            decayed = state * g[:, t, :, None, None].exp()
            update = beta[:, t, :, None] * (v[:, t] - (decayed * k[:, t, :, :, None]).sum(2))
            state = decayed + k[:, t, :, :, None] * update[:, :, None]
            outs.append((state * q[:, t, :, :, None]).sum(2))
        states.append(state)
    return torch.stack(outs, dim=1) * (scale or q.shape[3] ** -0.5), torch.cat(states)


def weights(result):
    """The gradient that the tests' loss gives a result."""
    return normal(*result.shape, seed=7)


def results_and_gradients(function, inputs, used=(0, 1), **options):
    results = function(**inputs, **options)
    loss = sum((results[index] * torch.from_numpy(weights(results[index]))).sum() for index in used)
    gradients = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)
    return [x.detach() for x in (*(results[index] for index in used), *gradients)]


def expected(inputs, used=(0, 1), **options):
    return [x.numpy() for x in results_and_gradients(recurrence, leaves(inputs, torch.float64), used, **options)]


def assert_close(found, wanted):
    for index, (got, want) in enumerate(zip(found, wanted, strict=True)):
        if want.any():
            assert relative_error(got, want) <= KERNEL_BOUNDS[describe(got)[1]], index
        else:
            assert not got.any(), index


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)], ids=["both", "out", "state"])
def test_autograd_gives_all_six_gradients(used, device):
    found = results_and_gradients(lf.gated_delta_rule, leaves(arrays()), used, scale=0.3, device=device, **OPTIONS)
    assert_close(found, expected(arrays(), used, scale=0.3))


def test_the_defaults_take_no_state_and_return_none():
    inputs = arrays() | {"k": arrays()["k"] / 8}
    del inputs["initial_state"]
    wanted = expected(inputs, (0,), normalise=False)
    assert_close(results_and_gradients(lf.gated_delta_rule, leaves(inputs), (0,)), wanted)
    out, state = lf.gated_delta_rule(**inputs)
    *gradients, grad_state = lf.gated_delta_rule_backward(**inputs, grad_out=weights(out))
    assert_close([out, *gradients], wanted)
    assert state is grad_state is lf.gated_delta_rule(**leaves(inputs))[1] is None


@pytest.mark.parametrize(("kind", "dtype"), KINDS)
def test_each_kind_of_strided_array_with_a_state_of_its_type(kind, dtype):
    wanted = expected(arrays(tokens=9))
    inputs = {name: as_kind(x, kind, dtype, strided=True) for name, x in arrays(tokens=9).items()}
    grad_out, grad_state = (as_kind(weights(x), kind, dtype, strided=True) for x in wanted[:2])
    found = lf.gated_delta_rule(**inputs, **OPTIONS) + lf.gated_delta_rule_backward(
        **inputs, grad_out=grad_out, grad_final_state=grad_state, use_qk_l2norm_in_kernel=True
    )
    assert isinstance(found[1], torch.Tensor if kind == "torch" else np.ndarray)
    found = [torch.from_dlpack(x) for x in found]
    assert [describe(x)[1] for x in found] == [dtype, "float32", *3 * [dtype], *3 * ["float32"]]
    assert_close(found, wanted)


def test_arrays_of_other_kinds_beside_a_pytorch_query():
    inputs = arrays(tokens=9)
    mixed = inputs | {"q": leaves(inputs)["q"], "g": inputs["g"].astype(ml_dtypes.bfloat16)}
    out, _ = lf.gated_delta_rule(**mixed, **OPTIONS)
    out.backward(torch.from_numpy(weights(out)))
    assert_close([out.detach(), mixed["q"].grad], expected(inputs, (0,))[:2])


def test_gradients_in_16_bits_have_the_types_of_their_inputs():
    found = results_and_gradients(lf.gated_delta_rule, leaves(arrays(), torch.bfloat16), **OPTIONS)
    assert [x.dtype for x in found[2:]] == 6 * [torch.bfloat16]
    assert_close(found, expected(arrays()))


def test_autocast_makes_the_types_of_q_k_and_v_agree():
    inputs = leaves(arrays()) | {"v": leaves(arrays(), torch.bfloat16)["v"]}
    with torch.autocast("cpu", torch.bfloat16):
        out, state, dq, dk, *others = results_and_gradients(lf.gated_delta_rule, inputs, **OPTIONS)
    assert (out.dtype, state.dtype, dq.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_close([out, state, dq.bfloat16(), dk.bfloat16(), *others], expected(arrays()))


@pytest.mark.parametrize("container", [list, np.array, lambda x: torch.tensor(x, dtype=torch.int32)])
def test_packed_sequences(container):
    starts, inputs = [0, 3, 3, 70], arrays(batch=1, sequences=3)
    wanted = expected(inputs, cu_seqlens=starts)
    options = {"cu_seqlens": container(starts), **OPTIONS}
    assert_close(results_and_gradients(lf.gated_delta_rule, leaves(inputs), **options), wanted)
    assert_close(lf.gated_delta_rule(**inputs, **options), wanted[:2])


def test_gradients_flow_through_a_state_passed_from_call_to_call():
    def in_pieces(initial_state, **inputs):
        outs = []
        for piece in (slice(0, 0), slice(0, 66), *(slice(t, t + 1) for t in range(66, 70))):
            tokens = {name: x[:, piece] for name, x in inputs.items()}
            out, initial_state = lf.gated_delta_rule(**tokens, initial_state=initial_state, **OPTIONS)
            outs.append(out)
        return torch.cat(outs, dim=1), initial_state

    assert_close(results_and_gradients(in_pieces, leaves(arrays())), expected(arrays()))


@pytest.mark.parametrize("has_states", [True, False])
def test_opcheck(has_states):
    inputs = leaves(arrays(batch=1, tokens=5, sequences=2), torch.float32 if has_states else torch.bfloat16)
    out, state = lf.gated_delta_rule(**inputs, cu_seqlens=[0, 2, 5], **OPTIONS)
    *tensors, initial_state = inputs.values()
    gate = [torch.zeros(4, requires_grad=True) for _ in range(2)]
    tensors += [initial_state, *gate, torch.tensor([0, 2, 5])] if has_states else 4 * [None]
    options = (None, True, has_states, False, False, "auto")
    reports = [torch.library.opcheck(torch.ops.longfold.gated_delta_rule.default, (*tensors, *options, has_states))]
    *tensors, out, state = (x if x is None else x.detach() for x in (*tensors, out, state if has_states else None))
    backward = torch.ops.longfold.gated_delta_rule_backward.default
    reports.append(torch.library.opcheck(backward, (*tensors, *options, out, state)))
    assert [set(report.values()) for report in reports] == 2 * [{"SUCCESS"}]


def test_one_compiled_graph_takes_any_length_and_packing():
    compiled = torch.compile(lf.gated_delta_rule, fullgraph=True, dynamic=True, backend="aot_eager")
    for starts, stance in [([0, 1, 2, 4, 5, 9], "default"), ([0, 5, 6, 11], "fail_on_recompile")]:
        inputs = arrays(batch=1, tokens=starts[-1], sequences=len(starts) - 1)
        with torch.compiler.set_stance(stance):
            found = results_and_gradients(compiled, leaves(inputs), cu_seqlens=torch.tensor(starts), **OPTIONS)
        assert_close(found, expected(inputs, cu_seqlens=starts))


def test_a_compiled_call_takes_numpys_scalar_as_its_scale():
    compiled = torch.compile(lf.gated_delta_rule, fullgraph=True, backend="aot_eager")
    inputs = leaves(arrays(tokens=3)) | {"scale": 1 / np.sqrt(7)}
    assert torch.equal(compiled(**inputs)[0], lf.gated_delta_rule(**inputs)[0])


def test_pytorch_is_not_imported_and_the_first_call_may_be_compiled():
    script = """
        import sys
        x, gates = ones[None, :5] / 8, ones[None, :5, :, 0] / 2
        out, _ = lf.gated_delta_rule(x, x, x, -gates, gates, cu_seqlens=[0, 2, 5])
        wanted = lf.gated_delta_rule_backward(x, x, x, -gates, gates, 2 * out, cu_seqlens=[0, 2, 5])[2]
        was_imported = "torch" in sys.modules
        import torch

        @torch.compile(fullgraph=True, backend="aot_eager")
        def loss(x, v, gates):
            return lf.gated_delta_rule(x, x, v, g=-gates, beta=gates, cu_seqlens=[0, 2, 5])[0].square().sum()

        v = torch.tensor(x, requires_grad=True)
        loss(torch.tensor(x), v, torch.tensor(gates)).backward()
        print(json.dumps([was_imported, bool(wanted.any()), np.array_equal(v.grad, wanted)]))
    """
    assert run_python(script) == [False, True, True]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_double_backward_and_forward_mode_are_refused():
    inputs = leaves(arrays(tokens=3))
    (dq,) = torch.autograd.grad(lf.gated_delta_rule(**inputs)[0].sum(), inputs["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        dq.sum().backward()
    with pytest.raises(RuntimeError, match="no forward-mode derivative, but v has a tangent"):
        torch.func.jvp(lambda v: lf.gated_delta_rule(**inputs | {"v": v})[0], (inputs["v"],), (inputs["v"],))


def test_gradients_that_would_be_lost_are_refused():
    x, gates = torch.ones(1, 2, 1, 8), torch.ones(1, 2, 1)
    with pytest.raises(TypeError, match="scale gets no gradient"):
        lf.gated_delta_rule(x, x, x, gates, gates, scale=torch.tensor(1.0, requires_grad=True))
    with pytest.raises(TypeError, match="q must be a PyTorch tensor too"):
        lf.gated_delta_rule(x.numpy(), x, x.clone().requires_grad_(), gates, gates)


def test_tensors_outside_host_and_cuda_memory_are_refused():
    with pytest.raises(TypeError, match="g must be in host or CUDA memory, not on meta"):
        lf.gated_delta_rule(**leaves(arrays()) | {"g": torch.empty(2, 70, 4, device="meta")})
    with FakeTensorMode(), pytest.raises(TypeError, match="q must be in host or CUDA memory, not on mps"):
        lf.gated_delta_rule(**{name: torch.empty(x.shape, device="mps") for name, x in arrays().items()})


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": normal(6, 2, 16)}, ValueError, r"q has the shape \[6, 2, 16\], but needs four axes"),
        ({"k": normal(1, 6, 2, 8)}, ValueError, r"k has the shape \[1, 6, 2, 8\], but needs \[1, 6, 2, 16\]"),
        ({"v": normal(1, 6, 3, 24)}, ValueError, "v has 3 heads"),
        ({"g": normal(1, 4, 6)}, ValueError, r"g has the shape \[1, 4, 6\], but needs \[1, 6, 4\]"),
        ({"beta": np.ones((1, 6, 4))}, TypeError, "beta must be float32, float16 or bfloat16"),
        ({"k": None}, TypeError, "k must be a NumPy, PyTorch or DLPack array"),
        ({"initial_state": normal(1, 4, 24, 16)}, ValueError, r"initial_state has the shape \[1, 4, 24, 16\]"),
        ({"cu_seqlens": [0, 2, 6]}, ValueError, r"initial_state .* needs \[2, 4, 16, 24\]"),
        ({"cu_seqlens": [0, 4, 2, 6]}, ValueError, "cu_seqlens must not decrease"),
        ({"cu_seqlens": [0, 7]}, ValueError, "cu_seqlens ends with 7, but there are only 6 tokens"),
        ({"cu_seqlens": []}, ValueError, "cu_seqlens has 0 entries"),
        ({"cu_seqlens": np.array([0.0, 6.0])}, TypeError, "each of cu_seqlens must be an integer, not float"),
        ({"cu_seqlens": np.array([[0, 6]])}, TypeError, "each of cu_seqlens must be an integer, not list"),
        ({"cu_seqlens": 6}, TypeError, "cu_seqlens must be a sequence of integers"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"device": "abacus"}, ValueError, "abacus"),
    ],
)
def test_bad_input_is_named(changes, error, message, convert):
    inputs = arrays(batch=1, tokens=6) | changes
    with pytest.raises(error, match=message):
        lf.gated_delta_rule(**{name: convert(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()})


def test_a_gradient_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"gradient of out has the shape \[2, 70, 2, 16\]"):
        lf.gated_delta_rule_backward(**arrays(), grad_out=arrays()["q"])


@pytest.mark.parametrize(("device", "tokens", "dim"), [("cpu", 512, 8), ("meta", 8192, 128)])
def test_autograd_keeps_nothing_but_the_inputs(device, tokens, dim):
    shapes = [*3 * [(1, tokens, 32, dim)], *2 * [(1, tokens, 32)], (1, 32, dim, dim)]
    inputs = {name: torch.zeros(x, device=device, requires_grad=True) for name, x in zip(NAMES, shapes, strict=True)}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out, state = lf.gated_delta_rule(**inputs, **OPTIONS)
    assert [id(x) for x in saved] == [id(x) for x in inputs.values()]
    assert not any(isinstance(x, torch.Tensor) for x in vars(out.grad_fn).values())
    (out.sum() + state.sum()).backward()
    assert [x.grad.shape for x in inputs.values()] == shapes


@pytest.mark.skipif(not memory.can_measure(), reason="needs Linux and glibc")
def test_training_takes_far_less_than_a_state_a_token_and_stays_flat():
    data = torch.rand(4, 1, 2048, 32, 64)

    def step(tokens, dim):
        q, k, v, gates = (x[:, :tokens, :, :dim].detach().requires_grad_() for x in data)
        out, _ = lf.gated_delta_rule(q, k, v, gates[..., 0] - 1, gates[..., 1], use_qk_l2norm_in_kernel=True)
        out.backward(v.detach())

    step(2, 64)
    _, peak = memory.with_extra_peak(lambda: step(2048, 64))
    assert data[0].nbytes < peak < 2048 * 32 * 64 * 64 * 4 / 6  # The output and the gradients take a thirteenth.
    levels = []
    for _ in range(10):
        for tokens in [2048, *19 * [512]]:
            step(tokens, 8)
        levels.append(memory.resident_bytes())
    assert max(levels[5:]) - max(levels[:5]) < 2**21  # A leak of the smallest gradient would add over 6 MB.

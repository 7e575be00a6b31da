"""flash-linear-attention's arguments, against a float64 recurrence under PyTorch's autograd, and in its own layer."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cuda_support import NEEDS_CUDA, SLOW_CYCLES

import longfold as lf

BOUNDS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
PLACES = ["cpu", "webgpu", pytest.param("cuda", marks=NEEDS_CUDA)]
COMMON = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
ACTIVATED = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


def recurrence(q, k, v, g=None, beta=None, initial_state=None, gk=None, gv=None, dt_bias=0, **options):
    """Returns the output, the final states, and the state before each token."""
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    g = torch.zeros_like(v[..., 0]) if g is None else g
    beta = torch.ones_like(v[..., 0]) if beta is None else beta
    if options.get("use_gate_in_kernel"):
        g = -options["A_log"].exp() * F.softplus(g + dt_bias)
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if options.get("allow_neg_eigval") else 1)
    beta = beta if beta.ndim == 4 else beta[..., None]
    layout = (lambda x: x.mT) if options.get("state_v_first") else (lambda x: x)

    starts = options.get("cu_seqlens", [0, q.shape[1]])
    outs, finals, befores = [], [], []
    for (first, end), initial in zip(itertools.pairwise(starts), initial_state.split(len(q)), strict=True):
        state = layout(initial)
        for t in range(first, end):
            befores.append(layout(state))
            state = state * g[:, t, :, None, None].exp()
            state = state if gk is None else state * gk[:, t, :, :, None].exp()
            state = state if gv is None else state * gv[:, t, :, None, :].exp()
            update = beta[:, t] * (v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t]))
            state = state + k[:, t, :, :, None] * update[:, :, None]
            outs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]) / q.shape[3] ** 0.5)
        finals.append(layout(state))
    out = torch.cat([torch.stack(outs, dim=1), torch.zeros_like(v[:, starts[-1] :])], dim=1)
    return out, torch.cat(finals), torch.stack(befores, dim=1)


def drawn(*shape, seed=0):
    """Numbers that every float type holds exactly."""
    return (32 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).round() / 32


def make_inputs(options, extra=(), tokens=70, dims=(16, 24)):
    """4 heads on 2. `extra` names what is added, or with a minus what is left out."""
    batch, sequences = (1, len(options["cu_seqlens"]) - 1) if "cu_seqlens" in options else (2, 2)
    gates = (batch, tokens, 4)
    inputs = {
        "q": drawn(batch, tokens, 2, dims[0], seed=1),
        "k": drawn(batch, tokens, 2, dims[0], seed=2),
        "v": drawn(*gates, dims[1], seed=3),
        "g": -drawn(*gates, seed=4).abs() / 16,
        "beta": drawn(*gates, *dims[1:] * ("column_beta" in extra), seed=5),
        "initial_state": drawn(sequences, 4, *(dims[::-1] if options.get("state_v_first") else dims), seed=6),
    }
    if not options.get("use_beta_sigmoid_in_kernel"):
        inputs["beta"] = inputs["beta"].abs().clamp(max=1)
    if options.get("use_gate_in_kernel"):
        inputs |= {"g": 4 * drawn(*gates, seed=4), "A_log": drawn(4, seed=7) / 2 - 3, "dt_bias": drawn(4, seed=8)}
    inputs |= {name: -drawn(*gates, dim, seed=9).abs() / 8 for name, dim in zip(["gk", "gv"], dims, strict=True)}
    unwanted = {"gk", "gv"} - set(extra) | {name[1:] for name in extra if name.startswith("-")}
    return {name: x for name, x in inputs.items() if name not in unwanted}


def trained(function, inputs, **options):
    """The two results, and the gradient of each input."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out, state, *_ = function(**leaves, **options)
    loss = sum((x * drawn(*x.shape, seed=10).to(x.device)).sum() for x in (out, state))
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return {"out": out.detach(), "state": state.detach()} | dict(zip(leaves, gradients, strict=True))


def in_float64(inputs):
    return {name: x.double().cpu() for name, x in inputs.items()}


def assert_close(found, wanted, bound=None):
    assert found.keys() == wanted.keys()
    for name, want in wanted.items():
        got = torch.as_tensor(found[name])
        assert got.shape == want.shape, name
        assert (got.cpu() - want.cpu()).double().norm() <= (bound or BOUNDS[got.dtype]) * want.double().norm(), name


def placed(inputs, place):
    return {name: x.to("cuda" if place == "cuda" else "cpu") for name, x in inputs.items()}


CASES = {
    "gate": ({"use_gate_in_kernel": True}, []),
    "gate without bias": ({"use_gate_in_kernel": True}, ["-dt_bias"]),
    "sigmoid": ({"use_beta_sigmoid_in_kernel": True}, []),
    "doubled sigmoid": ({"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}, []),
    "values first": ({"state_v_first": True}, []),
    "no g and no beta": ({}, ["-g", "-beta"]),
    "packed with all": (ACTIVATED | {"state_v_first": True, "cu_seqlens": [0, 1, 1]}, []),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("case", CASES)
def test_each_option_with_its_gradients(case, tokens, place):
    options, extra = CASES[case]
    if "cu_seqlens" in options:
        options = options | {"cu_seqlens": [0, 1, 1, tokens]}
    inputs = make_inputs(options, extra, tokens)
    found = trained(lf.gated_delta_rule, placed(inputs, place), device=place, **COMMON, **options)
    assert_close(found, trained(recurrence, in_float64(inputs), **options))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({}, ["gk", "-g"]),
        ({"state_v_first": True}, ["gv"]),
        ({}, ["column_beta"]),
        (
            ACTIVATED | {"allow_neg_eigval": True, "state_v_first": True, "cu_seqlens": [0, 0, 2, 5]},
            ["gk", "gv", "column_beta"],
        ),
    ],
    ids=["gk", "gv", "beta", "all packed"],
)
def test_gates_for_each_channel(options, extra, place):
    inputs = make_inputs(options, extra, tokens=6)
    wanted = trained(recurrence, in_float64(inputs), **options)
    assert_close(trained(lf.gated_delta_rule, placed(inputs, place), device=place, **COMMON, **options), wanted)
    out, state = lf.gated_delta_rule(**{name: x.numpy() for name, x in inputs.items()}, **COMMON, **options)
    assert_close({"out": out, "state": state}, {name: wanted[name] for name in ("out", "state")})


def test_a_nan_after_the_last_sequence_leaves_channel_gates_zero_gradients():
    x = drawn(1, 6, 2, 8)
    gates = {name: (-x.abs()).index_fill(1, torch.tensor([4, 5]), torch.nan) for name in ("gk", "gv", "beta")}
    gates = {name: gate.requires_grad_() for name, gate in gates.items()}
    lf.gated_delta_rule(x, x, x, **gates, cu_seqlens=[0, 4], use_beta_sigmoid_in_kernel=True)[0].sum().backward()
    for gate in gates.values():
        assert gate.grad[:, :4].isfinite().all()
        assert not gate.grad[:, 4:].any()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_q_and_k_in_another_type_than_v(dtype, place):
    inputs = make_inputs({})
    inputs["v"] = inputs["v"].to(dtype)
    found = trained(lf.gated_delta_rule, placed(inputs, place), device=place, **COMMON)
    assert [found[name].dtype for name in ("out", "q", "k", "v")] == [dtype, torch.float32, torch.float32, dtype]
    assert_close(found, trained(recurrence, in_float64(inputs)))


@pytest.mark.parametrize("place", PLACES)
def test_tokens_after_the_last_sequence_get_zeros(place):
    options = ACTIVATED | {"cu_seqlens": [0, 3, 3, 40]}
    inputs = make_inputs(options)
    wanted = trained(recurrence, in_float64(inputs), **options)
    for name in ("q", "k", "v", "g", "beta"):
        inputs[name][:, 40:] = torch.nan
    options |= placed({"cu_seqlens": torch.tensor(options["cu_seqlens"])}, place)
    found = trained(lf.gated_delta_rule, placed(inputs, place), device=place, **COMMON, **options)
    assert_close(found, wanted)
    assert not any(found[name][:, 40:].any() for name in ("out", "q", "k", "v", "g", "beta"))


def test_the_gradients_of_a_gate_without_pytorch():
    options = ACTIVATED | {"state_v_first": True}
    inputs = make_inputs(options)
    wanted = trained(recurrence, in_float64(inputs), **options)
    upstream = {"grad_out": wanted.pop("out").shape, "grad_final_state": wanted.pop("state").shape}
    arrays = inputs | {name: drawn(*shape, seed=10) for name, shape in upstream.items()}
    arrays = {name: x.numpy() for name, x in arrays.items()}
    gradients = lf.gated_delta_rule_backward(**arrays, use_qk_l2norm_in_kernel=True, **options)
    assert_close(dict(zip(inputs, gradients, strict=True)), wanted)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("options", "firsts"),
    [
        ({}, [0, 64]),
        (ACTIVATED | {"state_v_first": True, "chunk_size": 16, "cu_seqlens": [0, 20, 20, 52]}, [0, 16, 20, 36]),
    ],
    ids=["batch", "packed"],
)
def test_the_state_before_each_chunk(options, firsts, place):
    inputs = make_inputs(options)
    out, state, befores = recurrence(**in_float64(inputs), **options)
    options = options | COMMON | {"return_intermediate_states": True, "device": place}
    with torch.no_grad():
        found = lf.gated_delta_rule(**placed(inputs, place), **options)
        fixed = lf.gated_delta_rule(**placed(inputs, place), **options, use_graph=True)[2]
    assert_close(dict(enumerate(found)), dict(enumerate([out, state, befores[:, firsts]])))
    assert fixed.shape[1] == (7 if "cu_seqlens" in options else 2)
    assert torch.equal(fixed[:, : len(firsts)], found[2])
    with pytest.raises(ValueError, match="return_intermediate_states has no gradients"):
        lf.gated_delta_rule(**inputs, **options)


def test_arguments_in_their_order_and_those_that_change_no_result():
    options = {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True, "state_v_first": True}
    bounds = torch.tensor([0, 30, 70])
    inputs = make_inputs(options | {"cu_seqlens": bounds})
    wanted = lf.gated_delta_rule(**inputs, scale=0.3, cu_seqlens=bounds, **COMMON, **options)
    *tokens, state = inputs.values()
    hints = bounds, torch.tensor([[0, 0], [1, 0]]), None, False, True, True, 2
    found = lf.gated_delta_rule(*tokens, 0.3, state, *5 * [True], bounds, *hints, chunk_size=32, A_log=torch.ones(4))
    assert all(map(torch.equal, found, wanted))
    options["transpose_state_layout"] = options.pop("state_v_first")
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        found = lf.gated_delta_rule(**inputs, scale=0.3, cu_seqlens=bounds, **COMMON, **options)
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cp_context": object()}, NotImplementedError, "no context parallelism, so cp_context"),
        ({"head_first": True}, TypeError, "head_first"),
        ({"chunk_size": 48}, ValueError, "chunk_size must be 16, 32 or 64"),
        ({"use_gate_in_kernel": True}, ValueError, "use_gate_in_kernel needs both g and A_log"),
        ({"use_gate_in_kernel": True, "A_log": torch.zeros(2)}, ValueError, r"A_log has the shape \[2\]"),
        ({"allow_neg_eigval": True}, ValueError, "allow_neg_eigval"),
        ({"state_v_first": True}, ValueError, "value_dim, key_dim] with state_v_first"),
        ({"state_v_first": True, "transpose_state_layout": True}, ValueError, "give only one"),
        ({"use_graph": True, "max_num_seqs": 3}, ValueError, "max_num_seqs is 3, but cu_seqlens has 2"),
        ({"gk": torch.zeros(1, 6, 2, 16)}, ValueError, r"gk has the shape .* needs \[1, 6, 4, 16\]"),
        ({"gv": np.zeros((1, 6, 4, 24), np.float32)}, TypeError, "all NumPy's or all PyTorch's"),
    ],
)
def test_what_cannot_be_honoured_is_named(changes, error, message):
    options = {"cu_seqlens": [0, 2, 6]}
    with pytest.raises(error, match=message):
        lf.gated_delta_rule(**make_inputs(options, tokens=6), **options, **changes)


def test_the_options_compile_into_one_graph():
    options = ACTIVATED | {"state_v_first": True, "cu_seqlens": [0, 3, 8]}
    inputs = make_inputs(options, tokens=9)
    compiled = torch.compile(lf.gated_delta_rule, fullgraph=True, backend="aot_eager")
    found = trained(compiled, inputs, **COMMON, **options | {"cu_seqlens": torch.tensor([0, 3, 8])})
    assert_close(found, trained(recurrence, in_float64(inputs), **options))


@NEEDS_CUDA
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_cu_seqlens_on_the_gpu_are_not_waited_for_and_may_change_in_a_graph(index_type):
    options = ACTIVATED | {"cu_seqlens": [0, 10, 100, 200]}
    inputs = placed(make_inputs(options, tokens=200, dims=(64, 64)), "cuda")
    inputs |= {name: inputs[name].bfloat16() for name in "qkv"}
    bounds = torch.tensor(options["cu_seqlens"], dtype=index_type, device="cuda")
    upstream = [drawn(*inputs[name].shape, seed=10).to(inputs[name]) for name in ("v", "initial_state")]

    def both_passes():
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        out, state = lf.gated_delta_rule(**leaves, **COMMON, **ACTIVATED, cu_seqlens=bounds)
        gradients = torch.autograd.grad([out, state], list(leaves.values()), upstream)
        return {"out": out.detach(), "state": state.detach()} | dict(zip(leaves, gradients, strict=True))

    both_passes()
    torch.cuda._sleep(SLOW_CYCLES)
    (slept := torch.cuda.Event()).record()
    both_passes()
    assert not slept.query()

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = both_passes()
    for starts in ([0, 130, 130, 200], [0, 1, 66, 150]):
        bounds.copy_(torch.tensor(starts))
        graph.replay()
        assert_close(found, trained(recurrence, in_float64(inputs), **ACTIVATED, cu_seqlens=starts), 1e-2)


@NEEDS_CUDA
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("heads", "is_packed"),
    [({}, False), ({"expand_v": 1, "head_dim": 128, "num_v_heads": 4, "allow_neg_eigval": True}, True)],
    ids=["default", "packed"],
)
def test_flash_linear_attentions_layer_trains_and_decodes_as_with_its_own_functions(heads, is_packed, monkeypatch):
    layers = pytest.importorskip("fla.layers.gated_deltanet")
    torch.manual_seed(0)
    settings = {"hidden_size": 256, "num_heads": 2, "layer_idx": 0, **heads}  # By default, states of 256 x 512.
    start = layers.GatedDeltaNet(**settings).cuda()
    x, target = torch.randn(2, *((1, 600) if is_packed else (2, 300)), 256, device="cuda")
    options = {"cu_seqlens": torch.tensor([0, 20, 400, 407, 600], device="cuda").int()} if is_packed else {}

    def run():
        layer = layers.GatedDeltaNet(**settings).cuda()
        layer.load_state_dict(start.state_dict())
        optimizer, found, losses = torch.optim.Adam(layer.parameters(), 1e-3), {}, []
        with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
            cache = pytest.importorskip("fla.models.cache_utils").Cache()
            steps = [layer.eval()(part, past_key_values=cache, use_cache=True)[0] for part in x[:, :22].split(20, 1)]
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                out = layer.train()(x, **options)[0]
            losses.append(F.mse_loss(out.float(), target))
            losses[-1].backward()
            found = found or {"out": out.detach()} | {name: w.grad.clone() for name, w in layer.named_parameters()}
            optimizer.step()
        return found | {"decoded": torch.cat(steps, dim=1)}, torch.stack(losses).tolist()

    wanted, their_losses = run()
    monkeypatch.setattr(layers, "chunk_gated_delta_rule", lf.gated_delta_rule)
    monkeypatch.setattr(layers, "fused_recurrent_gated_delta_rule", lf.gated_delta_rule)
    found, losses = run()
    assert_close(found, wanted, 2e-2)  # Either may be off by the bound of bfloat16.
    assert losses == pytest.approx(their_losses, rel=1e-3)
    assert losses[-1] < 0.95 * losses[0]

"""`attention`, `merge` and the batch calls of `Cache` from Python: arrays, empty inputs, errors and the manual."""

import re
from pathlib import Path

import numpy as np
import pytest
from array_kinds import KINDS, PlainDLPack, as_kind, describe, normal, relative_error
from float64_attention import attention
from kernel_bounds import KERNEL_BOUNDS

import longfold as lf

Q, K, V = normal(9, 4, 16, seed=1), normal(70, 2, 16, seed=2), normal(70, 2, 16, seed=3)
F32_BOUND = KERNEL_BOUNDS["float32"]


@pytest.fixture(params=["cpu", "webgpu"])
def device(request):
    return request.param


def attend(device, q=Q, k=K, v=V, **options):
    return lf.attention(q, k, v, **{"layout": "shd", "device": device} | options)


@pytest.mark.parametrize(("kind", "dtype"), [pair for pair in KINDS if pair != ("dlpack", "bfloat16")])
def test_results_have_the_kind_and_type_of_the_query(device, kind, dtype):
    def part(keys):
        q = as_kind(Q, kind, dtype, strided=True)
        return attend(device, q, K[keys], V[keys], return_lse=True)

    outs, lses = zip(part(slice(30)), part(slice(30, None)), strict=True)
    library = "torch" if kind == "torch" else "numpy"
    want_out, want_lse = attention(Q, K, V, causal=False)
    for out, lse in (part(slice(None)), lf.merge(outs, lses, device=device)):
        assert (describe(out), describe(lse)) == ((library, dtype), (library, "float32"))
        assert relative_error(out, want_out) <= KERNEL_BOUNDS[dtype]
        assert relative_error(lse, want_lse) <= F32_BOUND


def wrap(array, kind):
    if kind == "torch":
        return pytest.importorskip("torch").from_numpy(array)
    return PlainDLPack(array) if kind == "dlpack" else array


@pytest.mark.parametrize("kind", ["numpy", "torch", "dlpack"])
def test_a_bool_mask_hides_keys_whatever_they_hold(device, kind):
    visible = np.arange(len(K)) % 3 > 0
    k, v = (np.where(visible[:, None, None], x, np.float32(np.nan)) for x in (K, V))
    out = attend(device, Q, k, v, mask=wrap(visible, kind))
    assert relative_error(out, attention(Q, K[visible], V[visible], causal=False)[0]) <= F32_BOUND


@pytest.mark.parametrize(
    ("kind", "scale"),
    [("numpy", 1 / 32), ("numpy", np.float32(1 / 32)), ("dlpack", np.array(1 / 32, np.float16)), ("torch", 1 / 32)],
    ids=["float", "numpy-scalar", "no-axes", "torch"],
)
def test_int8_takes_a_number_as_its_scale(device, kind, scale):
    k, v = (np.clip(x * 32, -128, 127).astype(np.int8) for x in (K, V))
    out = attend(device, Q, wrap(k, kind), wrap(v, kind), k_scale=scale, v_scale=scale, v_bias=1)
    assert relative_error(out, attention(Q, k / 32, v / 32 + 1, causal=False)[0]) <= F32_BOUND


def test_options_may_be_torch_tensors(device):
    torch = pytest.importorskip("torch")
    sinks, bias = normal(4), normal(4, 16)
    parameters = {"sink_logits": sinks, "q_bias": bias, "k_scale": np.float32(2)}
    options = {name: torch.tensor(value, requires_grad=True) for name, value in parameters.items()}
    out = attend(device, scale=torch.tensor(0.125), kv_lengths=torch.tensor([50]), **options)
    want, _ = attention(Q + bias, 2 * K[:50], V[:50], causal=False, scale=0.125, sink_logits=sinks)
    assert relative_error(out, want) <= F32_BOUND


@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 9, 70), (2, 0, 70), (2, 9, 0), (0, 0, 0)])
def test_empty_axes(device, batch, queries, keys, masked):
    q, k = normal(batch, 4, queries, 16), normal(batch, 2, keys, 16)
    mask = np.ones((queries, keys), bool) if masked else None
    result = lf.attention(q, k, k, mask=mask, causal=True, v_bias=1, return_lse=True, device=device)
    for out, lse in (result, lf.merge([result[0]] * 2, [result[1]] * 2, device=device)):
        np.testing.assert_array_equal(out, np.zeros_like(q), strict=True)
        np.testing.assert_array_equal(lse, np.full(q.shape[:3], -np.inf, np.float32), strict=True)


def test_without_keys_the_sink_logits_are_the_log_sum_exp(device):
    sinks = [-np.inf, -1, 0, 30]
    out, lse = attend(device, Q, K[:0], V[:0], sink_logits=sinks, v_bias=1, return_lse=True)
    np.testing.assert_array_equal(out, np.zeros_like(Q))
    np.testing.assert_allclose(lse, np.broadcast_to(sinks, lse.shape), rtol=0, atol=F32_BOUND)


@pytest.mark.parametrize("score", [np.nan, np.inf])
def test_a_non_finite_score_spoils_its_row_alone(device, score):
    mask = np.zeros((len(Q), len(K)), np.float32)
    mask[2, 65] = score
    out, lse = attend(device, mask=mask, return_lse=True)
    assert np.isnan(out[2]).all()
    assert np.isnan(lse[2]).all()
    want, _ = attention(Q, K, V, causal=False)
    assert relative_error(np.delete(out, 2, axis=0), np.delete(want, 2, axis=0)) <= F32_BOUND


def test_merge_takes_stacked_parts_and_leaves_out_empty_ones(device):
    out, lse = attend(device, return_lse=True)
    outs = np.asfortranarray(np.stack([np.full_like(out, np.nan), out]))
    lses = np.asfortranarray(np.stack([np.full_like(lse, -np.inf), lse]))
    for got, want in zip(lf.merge(outs, lses, device=device), (out, lse), strict=True):
        assert relative_error(got, want) <= F32_BOUND


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": Q.tolist()}, TypeError, "q must be a NumPy.* not list"),
        ({"q": Q.astype(np.int8)}, TypeError, "q must be float32.* not int8"),
        ({"q": PlainDLPack(Q.astype(np.int8))}, ValueError, "q must be f32"),
        ({"k": K.astype(np.float64)}, TypeError, "k must be int8, float32.* not float64"),
        ({"v": V.astype(np.int8)}, ValueError, "v is int8, so it needs v_scale"),
        ({"q": Q[None]}, ValueError, r"q has the shape \[1, 9, 4, 16\], but the layout shd"),
        ({"q": Q[:, :3]}, ValueError, r"multiple .* q is \[9, 3, 16\], k is \[70, 2, 16\]"),
        ({"k": K[..., :8]}, ValueError, "q and k need the same head size"),
        ({"v": V[1:]}, ValueError, "k and v need the same tokens"),
        ({"v": normal(70, 2, 577)}, ValueError, "head sizes must be from 1 to 576"),
        ({"layout": "sdh"}, ValueError, "unknown layout 'sdh'"),
        ({"layout": ""}, ValueError, "unknown layout ''"),
        ({"layout": None}, TypeError, "layout must be a string"),
        ({"mask": np.ones((9, 70), np.int64)}, TypeError, "mask must be bool, .* not int64"),
        ({"mask": np.ones((70, 9), bool)}, ValueError, r"mask has the shape \[70, 9\].* \[1, 4, 9, 70\]"),
        ({"window": 0}, ValueError, "window must be positive"),
        ({"window": 2.5}, TypeError, "window must be an integer"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": 1e40}, ValueError, "scale must be finite"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"softcap": 3e38}, ValueError, "at most 1e"),
        ({"sink_logits": [0, 0]}, ValueError, "sink_logits has 2 entries for 4"),
        ({"kv_lengths": [71]}, ValueError, "kv_lengths holds 71"),
        ({"kv_lengths": [1, 1]}, ValueError, "kv_lengths has 2 entries for a batch of 1"),
        ({"kv_lengths": 70}, TypeError, "kv_lengths must be a sequence"),
        ({"k_bias": normal(4, 16)}, ValueError, r"k_bias has the shape \[4, 16\].* \[2, 16\]"),
        ({"v_scale": np.inf}, ValueError, "v_scale holds NaN or inf"),
        ({"device": "webgpu:99"}, lf.DeviceError, "webgpu"),
    ],
)
def test_attention_names_a_bad_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        attend(**{"device": "cpu"} | arguments)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "no parts"),
        (None, [], TypeError, "outs must be a list of arrays"),
        ([Q], PlainDLPack(Q[None, ..., 0]), TypeError, "lses must be a list of arrays"),
        ([Q, Q], [Q[..., 0]], ValueError, "2 outputs but 1 log-sum-exps"),
        ([Q, Q[1:]], [Q[..., 0]] * 2, ValueError, r"output 1 is f32 \[8, 4, 16\], but the first is f32 \[9, 4, 16\]"),
        ([Q], [Q[..., 0].astype(np.float16)], ValueError, r"log-sum-exp 0 is f16 .* needs f32 \[9, 4\]"),
    ],
)
def test_merge_names_a_bad_argument(outs, lses, error, message):
    with pytest.raises(error, match=message):
        lf.merge(outs, lses)


def small_cache(device):
    return lf.Cache(1, 2, 16, keys="f16", values="f16", device=device)


def test_a_ragged_batch_gives_each_sequence_its_own_rows(device):
    cache = small_cache(device)
    sequences = [cache.sequence() for _ in range(3)]
    cache.append(0, sequences, K[:61], V[:61], counts=np.array([0, 1, 60]))
    stepped = cache.step(0, iter(sequences), Q, K[61:], V[61:], counts=[2, 0, 7], return_lse=True)
    assert [sequence.length() for sequence in sequences] == [2, 1, 67]
    tokens = [np.r_[61:63], np.r_[:1], np.r_[1:61, 63:70]]

    first, last = attention(Q[:2], K[tokens[0]], V[tokens[0]]), attention(Q[2:], K[tokens[2]], V[tokens[2]])
    for result in (stepped, cache.attend(0, sequences, Q, counts=[2, 0, 7], return_lse=True)):
        for got, *want in zip(result, first, last, strict=True):
            assert relative_error(got, np.concatenate(want)) <= F32_BOUND

    out = cache.attend(0, sequences, as_kind(Q[:3], "torch", "float32"))
    assert describe(out) == ("torch", "float32")
    want = [attention(Q[row : row + 1], K[own], V[own])[0] for row, own in enumerate(tokens)]
    assert relative_error(out, np.concatenate(want)) <= F32_BOUND


def test_an_empty_batch(device):
    cache = small_cache(device)
    cache.append(0, [], K[:0], V[:0])
    assert cache.attend(0, [], Q[:0]).shape == cache.step(0, [], Q[:0], K[:0], V[:0]).shape == (0, 4, 16)
    assert cache.nbytes == 0


@pytest.mark.parametrize(
    ("members", "counts", "error", "message"),
    [
        (lambda a, b: a, None, TypeError, "sequences must be a list"),
        (lambda a, b: [a, None], None, TypeError, "sequences must be a list"),
        (lambda a, b: [a, a], None, ValueError, "in the batch twice"),
        (lambda a, b: [a, small_cache("cpu").sequence()], None, ValueError, "sequence 1 .* another cache"),
        (lambda a, b: [a, b], [2], ValueError, "counts has 1 entries for 2 sequences"),
        (lambda a, b: [a, b], [1, 2], ValueError, "counts add up to 3"),
        (lambda a, b: [a, b], [3, -1], ValueError, "cannot take -1 tokens"),
        (lambda a, b: [a, b], [1.0, 1.0], TypeError, "counts must be an integer"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(members, counts, error, message):
    cache = small_cache("cpu")
    a, b = cache.sequence(), cache.sequence()
    with pytest.raises(error, match=message):
        cache.append(0, members(a, b), K[:2], V[:2], counts=counts)
    with pytest.raises(error, match=message):
        cache.step(0, members(a, b), Q[:2], K[:2], V[:2], counts=counts)
    assert (a.length(), b.length(), cache.nbytes) == (0, 0, 0)


@pytest.mark.parametrize("name", ["attention.md", "cache.md"])
def test_the_snippets_of_the_manual_run(name):
    page = (Path(__file__).parents[2] / "docs" / name).read_text(encoding="utf-8")
    snippets = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})

"""`Cache` and `Sequence` from Python: arrays, options, errors, threads, and kernel error on a real model's tensors."""

import copy
import sys
import threading

import numpy as np
import pytest
from array_kinds import KINDS, PlainDLPack, as_kind, describe, normal, relative_error
from cli_support import CAPTURE
from float64_attention import attention
from kernel_bounds import KERNEL_BOUNDS

import longfold as lf
from longfold._evaluation.capture import Capture

QUANTIZED_KERNEL_BOUND = 2e-3

Q, K, V = normal(260, 4, 64, seed=1), normal(260, 2, 64, seed=2), normal(260, 2, 64, seed=3)


def cpu_cache(layers=1, kv_heads=2, head_dim=64, **options):
    return lf.Cache(layers, kv_heads, head_dim, **{"device": "cpu"} | options)


def filled(cache):
    sequence = cache.sequence()
    sequence.append(0, K, V)
    return sequence


@pytest.mark.parametrize("strided", [False, True], ids=["packed", "strided"])
@pytest.mark.parametrize(("kind", "dtype"), KINDS)
def test_every_kind_of_array_is_stored_alike(kind, dtype, strided):
    sequence = cpu_cache().sequence()
    sequence.append(0, as_kind(K, kind, dtype, strided), as_kind(V, kind, dtype, strided))
    np.testing.assert_array_equal(sequence.read(0), filled(cpu_cache()).read(0))
    assert [describe(x) for x in sequence.read(0)] == [("numpy", "float32")] * 2


@pytest.mark.parametrize("strided", [False, True], ids=["packed", "strided"])
@pytest.mark.parametrize(("kind", "dtype"), [pair for pair in KINDS if pair != ("dlpack", "bfloat16")])
def test_results_have_the_kind_and_type_of_the_query(kind, dtype, strided):
    q, k, v = (as_kind(x, kind, dtype, strided) for x in (Q, K, V))
    sequence = cpu_cache(keys="f16", values="f16").sequence()
    library = "torch" if kind == "torch" else "numpy"
    want_out, want_lse = attention(Q, K, V)
    for out, lse in (sequence.step(0, q, k, v, return_lse=True), sequence.attend(0, q, return_lse=True)):
        assert (describe(out), describe(lse)) == ((library, dtype), (library, "float32"))
        assert relative_error(out, want_out) <= KERNEL_BOUNDS[dtype]
        assert relative_error(lse, want_lse) <= KERNEL_BOUNDS["float32"]


def test_a_bf16_query_from_plain_dlpack_gets_a_bf16_result():
    """NumPy has no such type, so the result can only be another DLPack producer."""
    torch = pytest.importorskip("torch")
    out = torch.from_dlpack(filled(cpu_cache(keys="f16", values="f16")).attend(0, as_kind(Q, "dlpack", "bfloat16")))
    assert out.dtype == torch.bfloat16
    assert relative_error(out, attention(Q, K, V)[0]) <= KERNEL_BOUNDS["bfloat16"]


def test_numpy_views_of_every_sort_are_read():
    unaligned = np.frombuffer(b"\0" + K.tobytes(), np.float32, offset=1).reshape(K.shape)
    for view in (K[::-1, ::-1, ::-1], np.broadcast_to(K[0], K.shape), np.asfortranarray(K), unaligned):
        sequence = cpu_cache(keys="f16", values="f16").sequence()
        sequence.append(0, view, view)
        np.testing.assert_array_equal(sequence.read(0), (view, view))


def test_results_carry_no_gradient_and_outlive_their_cache():
    q = as_kind(Q, "torch", "float32").requires_grad_()
    out = filled(cpu_cache(keys="f16", values="f16")).attend(0, q)
    filled(cpu_cache()).attend(0, -Q)
    assert not out.requires_grad
    assert relative_error(out, attention(Q, K, V)[0]) <= KERNEL_BOUNDS["float32"]


@pytest.mark.parametrize(
    "options",
    [{"causal": False}, {"query_position": 7}, {"scale": 0.3}, {"softcap": 2}, {"sink_logits": normal(4) + 5}],
    ids=lambda options: next(iter(options)),
)
def test_each_option_reaches_the_kernel(options):
    out = filled(cpu_cache(keys="f16", values="f16")).attend(0, Q[:9], **options)
    assert relative_error(out, attention(Q[:9], K, V, **options)[0]) <= KERNEL_BOUNDS["float32"]


def test_options_may_differ_by_layer():
    cache = cpu_cache(2, keys=["f16", "tq2"], values=("int8", "f16"), window=[None, 5], value_dim=32)
    sequence = cache.sequence()
    for layer in range(2):
        sequence.append(layer, K, V[..., :32])
    (k0, v0), (k1, v1) = sequence.read(0), sequence.read(1)
    assert [np.array_equal(k, K) for k in (k0, k1)] == [True, False]
    assert [np.array_equal(v, V[..., :32]) for v in (v0, v1)] == [False, True]
    assert relative_error(sequence.attend(1, Q), attention(Q, k1, v1, window=5)[0]) <= QUANTIZED_KERNEL_BOUND
    assert 0 < cache.nbytes <= cache.reserved_bytes
    del sequence
    assert cache.nbytes == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": 0}, ValueError, "layers must be from 1"),
        ({"layers": 1.0}, TypeError, "layers must be an integer"),
        ({"kv_heads": 2**40}, ValueError, "kv_heads is"),
        ({"head_dim": 100}, ValueError, "head_dim must be a multiple of 8"),
        ({"keys": "int3"}, ValueError, "unknown format 'int3'"),
        ({"values": None}, TypeError, "values must be a string"),
        ({"keys": ["f16", "f16"]}, ValueError, "keys has 2 entries for 1 layers"),
        ({"dtype": np.float64}, ValueError, "unknown dtype 'float64'"),
        ({"window": 0}, ValueError, "window must be positive"),
        ({"hot_tokens": -1}, ValueError, "hot_tokens must not be negative"),
        ({"seed": 2**64}, ValueError, "seed is"),
        ({"device": "tpu"}, ValueError, "unknown device 'tpu'"),
        ({"device": 0}, TypeError, "device must be a string"),
        ({"device": "webgpu:99"}, lf.DeviceError, "webgpu"),
    ],
)
def test_wrong_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        cpu_cache(**options)


def test_a_tensors_own_device_names_the_device():
    assert cpu_cache(device=as_kind(Q, "torch", "float32").device).device().id == "cpu"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.append(0, K.tolist(), V), TypeError, "k must be a NumPy, PyTorch or DLPack array, not list"),
        (lambda s: s.append(0, K, V.astype(np.float64)), TypeError, "v must be float32, float16 or bfloat16"),
        (lambda s: s.append(0, K.astype(">f4"), V), TypeError, "k must be float32, float16 or bfloat16"),
        (lambda s: s.append(0, PlainDLPack(K.astype(np.uint16)), V), TypeError, "k must be float32"),
        (lambda s: s.append(0, as_kind(K, "torch", "int32"), V), TypeError, "not torch.int32"),
        (lambda s: s.append(0, as_kind(K, "torch", "float32").to("meta"), V), TypeError, "in host or CUDA memory"),
        (lambda s: s.append(0, np.array(1, np.float32), V), ValueError, "k is a scalar"),
        (lambda s: s.append(0, K[None], V), ValueError, r"k has the shape \[1, 260, 2, 64\]"),
        (lambda s: s.append(0, K, V + np.nan), ValueError, r"v\[0, 0, 0\] is NaN"),
        (lambda s: s.append(0, K + 1e5, V), ValueError, "beyond the range of int4"),
        (lambda s: s.append("0", K, V), TypeError, "layer must be an integer"),
        (lambda s: s.append(1, K, V), ValueError, "layer 1 is not in a cache of 1"),
        (lambda s: s.step(0, Q[:5], K, V), ValueError, "each token needs one query"),
        (lambda s: s.step(0, Q, K, V, scale="1"), TypeError, "scale must be a number"),
        (lambda s: s.step(0, Q, K, V, softcap=0), ValueError, "softcap must be positive"),
        (lambda s: s.step(0, Q, K, V, sink_logits=[]), ValueError, "sink_logits is empty"),
        (lambda s: s.attend(0, Q, sink_logits=normal(4, 2)), TypeError, "sink_logits must be a flat"),
        (lambda s: s.attend(0, Q, False), TypeError, "positional"),
        (lambda s: s.truncate(261), ValueError, "length must be from 0"),
        (lambda s: s.truncate(2**70), ValueError, "length is"),
    ],
)
def test_a_refused_call_changes_nothing(call, error, message):
    sequence = filled(cpu_cache())
    before = sequence.read(0)
    with pytest.raises(error, match=message):
        call(sequence)
    np.testing.assert_array_equal(sequence.read(0), before)


@pytest.mark.parametrize(
    "call",
    [
        lambda s, _: s.append(0, K, V),
        lambda s, _: s.attend(0, Q),
        lambda s, _: s.step(0, Q, K, V),
        lambda s, _: s.read(0),
        lambda _, codec: codec.encode(K),
    ],
    ids=["append", "attend", "step", "read", "encode"],
)
def test_the_gil_is_released(call):
    """With switching turned off, another thread can run only while a call has let go of the GIL."""
    sequence, codec = filled(cpu_cache()), lf.Codec("int4", 64)
    may_run, has_run = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: may_run.wait() and has_run.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        may_run.set()
        for _ in range(1000):
            call(sequence, codec)
            if ran_during_a_call := has_run.is_set():
                break
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert ran_during_a_call


@pytest.mark.parametrize(
    ("device", "name"),
    # A software GPU takes long to compile each format, so it gets one of each kind. The C++ cases have them all.
    [("cpu", name) for name in lf.FORMATS] + [("webgpu", name) for name in ("f16", "int4", "tq3-qjl", "basis-tq4")],
)
def test_kernel_error_on_a_real_model(device, name):
    capture = Capture.load(CAPTURE)
    layers, _, kv_heads, head_dim = capture.k.shape
    rope = lf.Rope(theta=1e5)  # SmolLM2's.
    sequence = lf.Cache(layers, kv_heads, head_dim, keys=name, values=name, rope=rope, device=device).sequence()
    bound = KERNEL_BOUNDS["float32"] if name in ("f16", "bf16") else QUANTIZED_KERNEL_BOUND
    for layer, q in enumerate(capture.q.astype(np.float32)):
        sequence.append(layer, capture.k[layer], capture.v[layer])
        want = attention(q, *sequence.read(layer))[0]
        assert relative_error(sequence.attend(layer, q), want) <= bound, f"prefill in layer {layer}"
        assert relative_error(sequence.attend(layer, q[-1:]), want[-1:]) <= bound, f"decode in layer {layer}"


def test_a_window_gives_back_the_memory_of_a_long_append():
    cache = lf.Cache(1, 1, 64, keys="f16", values="f16", window=128, device="cpu")
    sequence = cache.sequence()
    for tokens in (8192, 1):
        sequence.append(0, *np.ones((2, tokens, 1, 64), np.float16))
    assert cache.reserved_bytes <= 4 * cache.nbytes


def test_asking_the_package_for_a_missing_name_undoes_no_patch(monkeypatch):
    monkeypatch.setattr(lf, "Cache", None)
    assert not hasattr(lf, "absent")
    assert lf.Cache is None


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_fork(copier):
    sequence, token = lf.Cache(1, 1, 8, device="cpu").sequence(), np.ones((1, 1, 8), np.float32)
    sequence.append(0, token, token)
    other = copier(sequence)
    other.append(0, token, token)
    assert (sequence.length(), other.length()) == (1, 2)

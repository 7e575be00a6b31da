"""The operations on the caller's own pages, from Python."""

import pickle
import runpy

import float64_attention
import numpy as np
import pytest
import torch
from array_kinds import PlainDLPack, normal, relative_error
from cuda_support import NEEDS_CUDA
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_bounds import KERNEL_BOUNDS
from native_support import ROOT
from paged_support import FORMAT_BOUNDS, HEADS, HISTORY, Engine

import longfold as lf

DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]


def bounds(name, dtype):
    kernel_bound = KERNEL_BOUNDS[str(dtype).removeprefix("torch.")]
    return kernel_bound, kernel_bound + FORMAT_BOUNDS[name]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("f16", torch.float16), ("bf16", torch.bfloat16), ("int8", torch.float16), ("int4", torch.bfloat16)],
    ids=str,
)
def test_ragged_batches_of_decode_drafts_and_prefill(device, name, dtype, has_options):
    engine = Engine(device, dtype, name, dim=128)
    options = {}
    if has_options:
        options = {"window": 100, "softcap": 5.0, "scale": 0.1, "sink_logits": torch.arange(HEADS, device=device) / 2}
    if device == "cuda":
        assert [engine.kernels.kernel(heads=HEADS, queries=n, dtype=dtype) for n in (1, 200)] == ["decode", "prefill"]
    for leaving, counts in HISTORY:
        for row in leaving:
            engine.leave(row)
        engine.plan(counts)
        engine.step(**options)
        engine.check(*bounds(name, dtype), **options)


@NEEDS_CUDA
@pytest.mark.parametrize(
    ("name", "dtype"), [("f16", torch.float16), ("int8", torch.bfloat16), ("int4", torch.float16)], ids=str
)
@pytest.mark.parametrize(("max_queries", "warms_up"), [(1, True), (None, True), (None, False)])
def test_one_graph_serves_rows_that_join_leave_and_grow(name, dtype, max_queries, warms_up):
    engine, sinks = Engine("cuda", dtype, name, dim=128), torch.zeros(HEADS, device="cuda")
    graph = torch.cuda.CUDAGraph()
    if warms_up:
        engine.step()
    with torch.cuda.graph(graph):  # With no row yet.
        engine.step(sink_logits=sinks, max_queries=max_queries)
    for leaving, counts in HISTORY + 70 * [([], [1, 1, 0, 2])]:
        for row in leaving:
            engine.leave(row)
        engine.plan(counts)
        sinks.normal_()
        graph.replay()
        engine.check(*bounds(name, dtype), sink_logits=sinks)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["f16", "int8", "tq4"]),
    st.none() | st.integers(1, 200),
    st.lists(st.lists(st.sampled_from([-1, 0, 1, 1, 3, 62, 64, 70]), min_size=4, max_size=4), min_size=2, max_size=7),
)
def test_random_histories(name, window, steps):
    """A count of -1 makes its row leave."""
    engine = Engine("cpu", torch.float32, name)
    for counts in steps:
        for row in np.flatnonzero(np.array(counts) < 0):
            engine.leave(row)
        engine.plan([max(count, 0) for count in counts])
        engine.step(window=window)
        engine.check(*bounds(name, torch.float32), window=window)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("table", "entry", "value"), [("block_table", (1, 0), 10**6), ("lengths", 1, 10**6)])
def test_a_bad_entry_makes_only_its_row_nan(device, table, entry, value):
    engine = Engine(device, torch.float16, "int4")
    engine.plan([70, 5, 1, 0])
    engine.step()
    expected = engine.out.clone()
    expected[70:75] = torch.nan
    getattr(engine.batch, table)[entry] = value
    engine.step()
    torch.testing.assert_close(engine.out, expected, equal_nan=True, rtol=0, atol=2e-3)


def one_row(device="cpu"):
    """The kernels, and the NumPy arguments of a row of 70 tokens whose first page has no exact copy."""
    kernels = lf.PagedKernels(2, 64, keys="int8", values="int8", device=device)
    size = kernels.workspace_bytes(heads=4, rows=1, row_pages=2, queries=70)
    q, k, v = (x.copy() for x in np.split(normal(70, 8, 64), [4, 6], axis=1))
    return kernels, {
        "pages": np.zeros((3, 2, kernels.head_bytes), np.uint8),
        "block_table": np.int32([[2, 0]]),
        "lengths": np.int32([70]),
        "query_starts": np.int32([0, 70]),
        "exact_pages": np.zeros((1, 2, kernels.exact_head_bytes), np.uint8),
        "exact_slots": np.int32([0, -1, -1]),
        "q": q,
        "k": k,
        "v": v,
        "out": np.zeros_like(q),
        "workspace": np.zeros(size, np.uint8),
        "lse": np.zeros((70, 4), np.float32),
    }


def run(kernels, q, k, v, out, workspace, lse, **members):
    batch = lf.PagedBatch(**members)
    kernels.store(batch, k, v)
    kernels.encode(batch)
    kernels.attend(batch, q, out, workspace, lse=lse)


@pytest.mark.parametrize(
    ("device", "uploads"),
    [
        ("cpu", False),
        ("reference", False),
        ("cpu", True),
        ("webgpu", True),
        pytest.param("cuda", True, marks=NEEDS_CUDA),
    ],
)
def test_numpy_arrays_and_device_tensors(device, uploads):
    kernels, arrays = one_row(device)
    wanted = float64_attention.attention(arrays["q"], arrays["k"], arrays["v"])
    if uploads:
        arrays = {name: kernels.upload(x) for name, x in arrays.items()}
    run(pickle.loads(pickle.dumps(kernels)), **arrays)
    for name, want in zip(("out", "lse"), wanted, strict=True):
        assert relative_error(arrays[name].numpy() if uploads else arrays[name], want) < FORMAT_BOUNDS["int8"]


def read_only(x):
    return np.broadcast_to(x, x.shape)


def misaligned(x):
    return np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)


@pytest.mark.parametrize(
    ("name", "spoil", "kind", "message"),
    [
        ("pages", read_only, ValueError, "pages is written in place, but is read-only"),
        ("exact_pages", read_only, ValueError, "exact_pages is written in place, but is read-only"),
        ("lse", read_only, ValueError, "lse is written in place, but is read-only"),
        ("out", misaligned, ValueError, "out is written in place, but is not aligned"),
        ("out", lambda x: torch.tensor(x, requires_grad=True), ValueError, "out .* must not require a gradient"),
        ("out", PlainDLPack, TypeError, "out is written in place, so it must be"),
        ("out", np.asfortranarray, ValueError, "out has the strides"),
        ("out", np.float16, ValueError, "out must be f32"),
        ("block_table", np.int64, TypeError, "block_table must be int32, not int64"),
        ("lengths", list, TypeError, "lengths must be a NumPy, PyTorch or DLPack array"),
        ("pages", lambda x: x[:, :, :-16], ValueError, "pages has the shape"),
        ("exact_slots", lambda x: None, ValueError, "go together"),
    ],
)
def test_bad_arguments_are_named(name, spoil, kind, message):
    kernels, arrays = one_row()
    with pytest.raises(kind, match=message):
        run(kernels, **arrays | {name: spoil(arrays[name])})


def test_autograd_notices_that_a_saved_output_is_overwritten():
    engine, weight = Engine("cpu", torch.float32, "f16"), torch.ones(1, requires_grad=True)
    loss = (engine.out * weight).sum()
    engine.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_example_checks_itself(capsys):
    runpy.run_path(str(ROOT / "examples/paged_engine.py"))["main"]("cpu")
    assert "12 requests" in capsys.readouterr().out

"""The operation alone, against float64."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from driver import Ggml, Graph, Problem, Side, causal_mask, relative_error

TYPES = ("f16", "bf16", "q8_0", "q4_0")


@pytest.fixture(scope="module")
def ggml():
    return Ggml()


def make(queries, keys=700, types=("q4_0", "q8_0"), sequences=1, kv_heads=2, group=3, dims=(64, 64)):
    random = np.random.default_rng(0)
    k, v = (
        Side.of(name, random.standard_normal((sequences, keys, kv_heads, dim)))
        for name, dim in zip(types, dims, strict=True)
    )
    q = 2 * random.standard_normal((sequences, queries, kv_heads * group, dims[0]), np.float32)
    return Problem(q, k, v, causal_mask(queries, keys))


def check(ggml, problem):
    """ggml's own code rounds the queries, and would miss this bound by far."""
    sequences, _, heads, _ = problem.q.shape
    want = np.array([[problem.in_float64(s, h) for h in range(heads)] for s in range(sequences)]).swapaxes(1, 2)
    for is_head_major, threads in ((False, 1), (False, 2), (True, 3)):
        ggml.set_threads(threads)
        got = Graph(ggml, replace(problem, is_head_major=is_head_major)).compute(ggml.longfold)
        assert relative_error(got, want) < 1e-5


def spoiled(side, tokens):
    """Every element and scale of these tokens is NaN."""
    stored = side.stored.copy()
    stored.view(np.uint8)[:, tokens] = 0xFF
    return replace(side, stored=stored)


each_tiling = pytest.mark.parametrize("queries", [1, 3, 50])


@each_tiling
@pytest.mark.parametrize("types", list(itertools.product(TYPES, repeat=2)), ids="-".join)
def test_any_mix_of_types(ggml, types, queries):
    check(ggml, make(queries, types=types))


@each_tiling
@pytest.mark.parametrize(
    "shape",
    [
        {"group": 1, "dims": (96, 32)},
        {"group": 8, "dims": (128, 128), "keys": 2500},
        {"group": 16, "kv_heads": 1, "dims": (576, 512)},
        {"types": ("f16", "f32"), "dims": (72, 80), "keys": 65},
        {"sequences": 3},
    ],
    ids=str,
)
def test_shapes(ggml, shape, queries):
    check(ggml, make(queries, **shape))


@each_tiling
def test_sinks_softcap_and_a_mask_for_each_head_and_sequence(ggml, queries):
    random = np.random.default_rng(1)
    mask = random.standard_normal((2, 6, queries, 700)).astype(np.float16)
    mask[mask < -0.5] = -np.inf
    mask[1, 2, 0] = -np.inf
    problem = replace(make(queries, sequences=2), mask=mask, softcap=3)
    check(ggml, problem)
    check(ggml, replace(problem, sinks=np.linspace(-2, 8, 6, dtype=np.float32)))


@each_tiling
@pytest.mark.parametrize("name", TYPES)
def test_a_unified_cache_may_hold_anything_in_its_hidden_cells(ggml, name, queries):
    owners = np.repeat([0, -1, 1, 0, -1, 2, -1], [70, 150, 130, 90, 1, 200, 59])
    owners[450:600] = np.arange(150) % 4 - 1
    mask = np.where(owners == np.arange(queries)[:, None] * 3 // queries, 0, -np.inf).astype(np.float16)
    problem = make(queries, types=(name, name))
    check(
        ggml,
        replace(problem, k=spoiled(problem.k, owners < 0), v=spoiled(problem.v, owners < 0), mask=mask[None, None]),
    )


@each_tiling
def test_each_sequence_may_list_its_rows_of_one_cache(ggml, queries):
    rows = np.random.default_rng(1).permutation(np.arange(1, 700, dtype=np.int32))[:600].reshape(2, 300)
    rows[1, 170:] = -1
    mask = np.where(rows[:, None, None] < 0, -np.inf, causal_mask(queries, 300)).astype(np.float16)
    cache = make(queries)
    check(ggml, Problem(make(queries, sequences=2).q, spoiled(cache.k, [0]), spoiled(cache.v, [0]), mask, rows=rows))


@pytest.mark.parametrize(
    ("problem", "reason"),
    [(make(2, types=("q5_0", "f16")), "a cache of type q5_0"), (replace(make(2), max_bias=8), "ALiBi")],
)
def test_ggml_runs_what_is_declined(ggml, problem, reason, capfd):
    graph = Graph(ggml, problem)
    got = graph.compute(ggml.longfold).copy()
    assert np.array_equal(got, graph.compute(ggml.stock))
    assert f"leaving attention with {reason} to ggml" in capfd.readouterr().err


def test_a_graph_is_left_as_it_was(ggml):
    graph = Graph(ggml, make(2))
    stock, ours, stock_again, ours_again = (graph.compute(b).copy() for b in [ggml.stock, ggml.longfold] * 2)
    assert np.array_equal(stock, stock_again)
    assert np.array_equal(ours, ours_again)
    assert not np.array_equal(stock, ours)


def test_it_runs_on_ggmls_threads_and_starts_none(ggml):
    graph = Graph(ggml, make(50))
    ggml.set_threads(5)
    graph.compute(ggml.stock)
    threads = set(Path("/proc/self/task").iterdir())
    graph.compute(ggml.longfold)
    assert set(Path("/proc/self/task").iterdir()) == threads

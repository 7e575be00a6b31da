"""`longfold bench` on a tiny shape. Nothing here depends on how long a call takes."""

import json
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from cuda_support import NEEDS_CUDA

import longfold as lf
from longfold import _core
from longfold._bench import cases, clock, contest, ggml, memory, ours, paged, timing, workload
from longfold.cli import bench_attention, main

TINY = ["bench", "--device", "cpu", "--tokens", "300", "--heads", "6", "--kv-heads", "3", "--formats", "f16,int4"]
DELTA = ["bench", "--work", "delta-rule", "--heads", "4", "--kv-heads", "2", "--head-dim", "16"]


@pytest.fixture(autouse=True)
def _few_rounds_and_copies(monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 3)
    monkeypatch.setattr(workload, "_MAX_COPIES", 2)
    monkeypatch.setattr(contest, "_READ_BYTES", 3 * 2**20)
    for module in (timing, contest):
        monkeypatch.setattr(module, "SHORT_WARM_UP_SECONDS", 0)


@pytest.fixture
def bench(capsys):
    def report(*options, status=0):
        assert main([*TINY, *options, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return report


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_each_format_is_checked_and_sized(device, bench):
    report = bench("--device", device, "--tokens", "700", "--chunk", "300", "--no-peers")
    (case,) = report["cases"]
    f16, int4 = case["longfold"]
    assert (report["device"]["backend"], report["missing"], report["failures"]) == (device, {}, [])
    assert cases.Case(**case["shape"]) == cases.Case(700, 6, 3, 128)
    assert (f16["name"], int4["name"], case["peers"]) == ("f16", "int4", [])
    assert int4["bytes"] < 700 * 3 * 128 * 4 <= f16["bytes"]
    assert 0 < max(f16["error"], int4["error"]) <= 2e-3
    assert int4["speed_over_f16"] == pytest.approx(f16["microseconds"] / int4["microseconds"])
    assert int4["ceiling_share"] == pytest.approx(
        int4["bytes"] / int4["microseconds"] / 1e3 / report["read_gb_per_second"]
    )


@pytest.mark.parametrize(
    "options",
    ["", "--queries 4 --batch 2 --append", "--work prefill", "--work prefill --queries 70", "--work prefill --append"],
)
def test_the_peers_compute_the_same_attention(options, bench):
    pytest.importorskip("torch")
    (case,) = bench("--head-dim", "32", *options.split())["cases"]
    names = ["PyTorch f16", "PyTorch bf16", "PyTorch f32"]
    names += ["llama.cpp f16", "llama.cpp q8_0", "llama.cpp q4_0"] if find_spec("llama_cpp") else []
    assert [row["name"] for row in case["peers"]] == names
    best = min(row["microseconds"] for row in case["peers"])
    assert [row["speed_over_peer"] * row["microseconds"] for row in case["longfold"]] == pytest.approx([best, best])


def test_a_peer_that_is_not_installed_is_missing(capsys, monkeypatch, tmp_path):
    for package in ("torch", "llama_cpp"):
        monkeypatch.setitem(sys.modules, package, None)
    ggml.library.cache_clear()
    assert main([*TINY, "--json", str(tmp_path / "report.json")]) == 0
    out, err = capsys.readouterr()
    assert all(text in out for text in ("300 tokens", "f16", "int4", "Ceiling"))
    assert "llama-cpp-python is not installed" in err
    assert list(json.loads((tmp_path / "report.json").read_text())["missing"]) == ["PyTorch", "llama.cpp"]


def test_the_sweep_has_each_shape(capsys, tmp_path):
    assert main([*TINY, "--sweep", "--no-peers", "--json", str(tmp_path / "sweep.json")]) == 0
    found = json.loads((tmp_path / "sweep.json").read_text())["cases"]
    shapes = [cases.Case(**case["shape"]) for case in found]
    assert {shape.heads // shape.kv_heads for shape in shapes} >= {1, 3, 8}
    assert {(shape.head_dim, shape.queries, shape.batch) for shape in shapes} >= {(64, 1, 1), (128, 4, 1), (128, 1, 16)}
    assert cases.Case(604, 24, 4, 256, queries=4, append=True) in shapes
    assert all(len(case["longfold"]) == 2 for case in found)
    assert capsys.readouterr().out.count("batch 16") == 3


@pytest.mark.parametrize(
    "options", ["--formats f16,int4,tq3 --batch 3 --queries 4", "--tokens 40,512", "--device webgpu --formats int4"]
)
def test_the_paged_operations_read_what_a_cache_would(options, bench, monkeypatch):
    monkeypatch.setattr(paged, "_PIECE_ELEMENTS", 130 * 3 * 128)
    reports = [bench(*options.split(), "--no-peers", *more)["cases"] for more in ([], ["--paged"])]
    cached, pooled = ([row for case in report for row in case["longfold"]] for report in reports)
    assert all(0 < row["error"] <= 2e-3 for row in pooled)
    assert [row["bytes"] for row in pooled] == pytest.approx([row["bytes"] for row in cached], rel=0.01)


def test_a_server_s_shapes_lie_on_shuffled_pages(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(bench_attention, "serving", lambda base: dict(list(cases.serving(base).items())[-2:]))
    heads = ["--heads", "2", "--kv-heads", "1", "--head-dim", "32"]
    path = tmp_path / "serving.json"
    assert main(["bench", "--serving", "--device", "cpu", *heads, "--formats", "int4", "--json", str(path)]) == 0
    even, uneven = json.loads(path.read_text())["cases"]
    assert uneven["longfold"][0]["bytes"] == pytest.approx(even["longfold"][0]["bytes"], rel=0.01)
    assert "Share of the read ceiling" in capsys.readouterr().out

    shape = cases.Case(**uneven["shape"])
    table = cases.shuffled_table(shape)
    pages = np.concatenate([row[: length // 64] for row, length in zip(table, shape.lengths, strict=True)])
    assert sorted(pages) == list(range(2048 + 63 * 16))
    assert np.mean(np.diff(pages) == 1) < 0.01


@NEEDS_CUDA
def test_flashinfer_computes_the_same_attention(bench):
    pytest.importorskip("flashinfer")
    (case,) = bench("--device", "cuda", "--heads", "32", "--kv-heads", "8", "--batch", "3", "--paged")["cases"]
    assert {"FlashInfer f16", "FlashInfer FP8"} <= {row["name"] for row in case["peers"]}


def test_the_plot_has_a_line_for_each_format(bench, tmp_path):
    report = bench("--tokens", "300,100", "--no-peers", "--plot", str(tmp_path / "decode.svg"))
    assert [case["shape"]["tokens"] for case in report["cases"]] == [300, 100]
    assert all(f">Longfold {name}</text>" in (tmp_path / "decode.svg").read_text() for name in ("f16", "int4"))


def test_a_basis_format_is_timed_with_a_rope(bench, monkeypatch):
    ropes = []

    def recording_cache(*geometry, **options):
        ropes.append(options["rope"])
        return lf.Cache(*geometry, **options)

    monkeypatch.setattr(ours, "Cache", recording_cache)
    bench("--formats", "basis-tq4", "--no-peers")
    assert set(ropes) == {lf.Rope()}


def test_a_wrong_result_is_not_timed(bench, monkeypatch):
    def other_rotation_in_the_large_cache(layers, *geometry, **options):
        return lf.Cache(layers, *geometry, **options, seed=layers)

    monkeypatch.setattr(ours, "Cache", other_rotation_in_the_large_cache)
    report = bench("--no-peers", status=1)
    assert [row["name"] for row in report["cases"][0]["longfold"]] == ["f16"]
    (failure,) = report["failures"]
    assert failure.startswith("int4 at 300 tokens, 6 heads on 3 of 128: off by")


def test_an_encoder_is_held_to_the_reference(bench, monkeypatch):
    (case,) = bench("--work", "encode", "--batch", "2")["cases"]
    assert [row["bytes"] for row in case["longfold"]] == [2 * 300 * 3 * 128 * 4] * 2

    def fewer_bits_off_the_reference(*geometry, **options):
        return lf.Cache(*geometry, **options | ({} if options["device"] == "reference" else {"values": "tq3"}))

    monkeypatch.setattr(ours, "Cache", fewer_bits_off_the_reference)
    assert "the encoder's error is" in bench("--work", "encode", "--formats", "int4", status=1)["failures"][0]


def test_one_wrong_query_fails_the_check():
    case = cases.Case(40, 4, 2, 16, queries=40)
    inputs = cases.make_inputs(case)
    out = lf.attention(*(np.array(x) for x in (inputs.q, inputs.k, inputs.v)), layout="shd", causal=True)
    answers = cases.Answers(case, inputs)
    assert answers.checked_error(out, 2e-3) > 0
    out[-1, 3] *= 1.02
    with pytest.raises(workload.WrongResultError):
        answers.checked_error(out, 2e-3)


@pytest.mark.parametrize(("clocks", "warm_up_rounds"), [([1980], 1), ([1700], 20), ([345, 1980], 20), ([], 20)])
def test_only_a_gpu_at_its_peak_skips_the_warm_up(clocks, warm_up_rounds, monkeypatch):
    rounds = []
    monkeypatch.setattr(clock, "_clocks", lambda query: [1980] * len(clocks) if "Max" in query else clocks)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: len(rounds) / 10)
    assert timing.median_seconds(lambda: rounds.append(1) or 0.1, 2, on_gpu=True) == (0.1, max(clocks, default=None))
    assert len(rounds) == warm_up_rounds + 3


def test_a_gpu_that_fell_to_its_idle_clock_is_timed_again(monkeypatch):
    rounds = []

    def mhz():
        return 345 if 2 <= len(rounds) < 50 else 1980

    monkeypatch.setattr(clock, "_clocks", lambda query: [1980 if "Max" in query else mhz()])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: len(rounds) / 10)
    assert timing.median_seconds(lambda: rounds.append(1) or 1980 / mhz(), 2, on_gpu=True) == (1, 1980)


class TestDeltaRule:
    @pytest.mark.parametrize(("device", "dtype", "bound"), [("cpu", "f16", 2e-3), ("webgpu", "bf16", 1e-2)])
    def test_each_length_is_checked_without_pytorch(self, device, dtype, bound, capsys, monkeypatch):
        for package in ("torch", "transformers"):
            monkeypatch.setitem(sys.modules, package, None)
        assert main([*DELTA, "--device", device, "--dtype", dtype, "--tokens", "70,900", "--no-peers", "--json=-"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["device"]["backend"], report["peers"]) == (device, [])
        assert report["shape"] == {"tokens": [70, 900], "heads": 4, "kv_heads": 2, "head_dim": 16, "dtype": dtype}
        passes = [(work, tokens) for tokens in (70, 900) for work in ("forward", "fwd+bwd")]
        assert [(row["work"], row["tokens"]) for row in report["longfold"]] == [("decode", 1), *passes]
        assert all(bound / 20 < row["error"] <= bound for row in report["longfold"])
        assert (report["longfold"][-1]["extra_bytes"] is not None) == (device == "cpu" and memory.can_measure())

    def test_a_gate_packed_samples_and_several_rows_are_checked_too(self, capsys):
        variant = ["--gate", "--samples", "5", "--batch", "3"]
        assert main([*DELTA, "--device", "cpu", "--tokens", "900", *variant, "--no-peers", "--json=-"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["variant"] == {"rows": 3, "samples": 5, "has_gate": True}
        assert [0 < row["error"] <= 1e-4 for row in report["longfold"]] == 3 * [True]

    def test_the_table_has_transformers_beside_each_row(self, capsys):
        pytest.importorskip("transformers")
        assert main([*DELTA, "--device", "cpu", "--tokens", "900"]) == 0
        table = capsys.readouterr().out
        assert table.count(" Longfold ") == table.count(" Transformers ") == 3

    def test_a_wrong_gradient_stops_the_run(self, capsys, monkeypatch):
        backward = _core.gated_delta_rule_backward

        def with_gates_swapped(arrays, options):
            q, k, v, g, beta, state = backward(arrays, options)
            return (q, k, v, g, beta, state) if options[-1].info.id == "reference" else (q, k, v, beta, g, state)

        monkeypatch.setattr(_core, "gated_delta_rule_backward", with_gates_swapped)
        assert main([*DELTA, "--device", "cpu", "--tokens", "70", "--no-peers"]) == 1
        assert "gradient of g is off by" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*TINY, "--heads", "7"], "not a multiple of --kv-heads"),
        ([*TINY, "--tokens", "1000000000"], "may be at most"),
        ([*TINY, "--tokens", "64,128", "--sweep"], "one number for --tokens"),
        ([*TINY, "--serving"], "--serving takes no --tokens"),
        ([*TINY, "--paged", "--append"], "--paged takes no --append"),
        ([*TINY, "--queries", "301"], "need as many --tokens"),
        ([*TINY, "--batch", "1000000"], "may be at most"),
        ([*TINY, "--work", "prefill", "--sweep"], "only for --work decode"),
        ([*TINY, "--plot", "decode.txt"], "must end in one of"),
        ([*TINY, "--json", "absent/report.json"], "cannot write absent/report.json"),
        ([*TINY, "--json", "decode.svg", "--plot", "./decode.svg"], "name the same file"),
        ([*TINY, "--dtype", "f32"], "only for --work delta-rule"),
        ([*DELTA, "--heads", "7"], "not a multiple of --kv-heads"),
        ([*DELTA, "--tokens", "64,1000000000"], "may be at most"),
        ([*DELTA, "--head-dim", "264"], "--head-dim may be at most 256"),
        ([*DELTA, "--chunk", "64"], "only for --work decode"),
    ],
)
def test_a_wrong_option_gets_one_line(arguments, message, capsys):
    assert main(arguments) != 0
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("work", ["decode", "generate"])
def test_an_unknown_format_is_a_wrong_argument(work, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["bench", "--work", work, "--formats", "f16,int5"])
    assert "unknown format 'int5'" in capsys.readouterr().err

"""`longfold bench` on a tiny shape. Nothing here depends on how long a call takes."""

import json
import sys

import pytest

import longfold as lf
from longfold import _core
from longfold._bench import memory, ours, timing, workload
from longfold.cli import main

TINY = ["bench", "--tokens", "700", "--heads", "8", "--kv-heads", "2", "--formats", "f16,int4"]
DELTA = ["bench", "--work", "delta-rule", "--heads", "4", "--kv-heads", "2", "--head-dim", "16"]


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_each_format_is_checked_and_sized(device, capsys):
    assert main([*TINY, "--device", device, "--chunk", "300", "--no-peers", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    f16, int4 = report["longfold"]
    assert report["device"]["backend"] == device
    assert report["shape"] == {"tokens": 700, "heads": 8, "kv_heads": 2, "head_dim": 128}
    assert (f16["name"], int4["name"], report["peers"]) == ("f16", "int4", [])
    assert int4["bytes"] < 700 * 2 * 128 * 4 <= f16["bytes"]
    assert max(f16["error"], int4["error"]) <= 2e-3


def test_a_basis_format_is_timed_with_a_rope(monkeypatch):
    ropes = []

    def recording_cache(*geometry, **options):
        ropes.append(options["rope"])
        return lf.Cache(*geometry, **options)

    monkeypatch.setattr(ours, "Cache", recording_cache)
    monkeypatch.setattr(workload, "_MAX_COPIES", 2)
    assert main([*TINY, "--formats", "basis-tq4", "--device", "cpu", "--no-peers"]) == 0
    assert set(ropes) == {lf.Rope()}


def test_the_table_has_a_row_for_each_format_and_for_pytorch(capsys):
    pytest.importorskip("torch")
    assert main([*TINY, "--device", "cpu"]) == 0
    table = capsys.readouterr().out
    for text in ("700 tokens", "f16", "int4", "PyTorch"):
        assert text in table


class TestDeltaRule:
    @pytest.fixture(autouse=True)
    def _few_rounds_and_copies(self, monkeypatch):
        monkeypatch.setattr(timing, "_ROUNDS", 3)
        monkeypatch.setattr(workload, "_MAX_COPIES", 2)

    @pytest.mark.parametrize(("device", "dtype", "bound"), [("cpu", "f16", 2e-3), ("webgpu", "bf16", 1e-2)])
    def test_each_length_is_checked_without_pytorch(self, device, dtype, bound, capsys, monkeypatch):
        for package in ("torch", "transformers"):
            monkeypatch.setitem(sys.modules, package, None)
        assert main([*DELTA, "--device", device, "--dtype", dtype, "--tokens", "70,900", "--no-peers", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["device"]["backend"], report["peers"]) == (device, [])
        assert report["shape"] == {"tokens": [70, 900], "heads": 4, "kv_heads": 2, "head_dim": 16, "dtype": dtype}
        passes = [(work, tokens) for tokens in (70, 900) for work in ("forward", "fwd+bwd")]
        assert [(row["work"], row["tokens"]) for row in report["longfold"]] == [("decode", 1), *passes]
        assert all(bound / 20 < row["error"] <= bound for row in report["longfold"])
        assert (report["longfold"][-1]["extra_bytes"] is not None) == (device == "cpu" and memory.can_measure())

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
        ([*TINY, "--formats", "int5"], "unknown format 'int5'"),
        ([*TINY, "--tokens", "1000000000"], "may be at most"),
        ([*TINY, "--tokens", "64,128"], "one number for --tokens"),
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

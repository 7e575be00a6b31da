"""`longfold bench` on a tiny shape. Nothing here depends on how long a call takes."""

import json

import pytest

from longfold.cli import main

TINY = ["bench", "--tokens", "700", "--heads", "8", "--kv-heads", "2", "--formats", "f16,int4"]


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


def test_the_table_has_a_row_for_each_format_and_for_pytorch(capsys):
    pytest.importorskip("torch")
    assert main([*TINY, "--device", "cpu"]) == 0
    table = capsys.readouterr().out
    for text in ("700 tokens", "f16", "int4", "PyTorch"):
        assert text in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--heads", "7"], "not a multiple of --kv-heads"),
        (["--formats", "int5"], "unknown format 'int5'"),
        (["--tokens", "1000000000"], "may be at most"),
    ],
)
def test_a_wrong_option_gets_one_line(arguments, message, capsys):
    assert main([*TINY, *arguments]) != 0
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err

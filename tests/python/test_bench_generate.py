"""`longfold bench --work generate` on tiny random models. Nothing here depends on how long a call takes."""

import json

import pytest
from tiny_models import save_checkpoint, tiny_model

from longfold._bench import generate
from longfold.cli import main
from longfold.transformers import _batch


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command with two turns and one reading, and returns its status, stdout and stderr."""
    monkeypatch.setattr(generate, "TURNS", 2)
    monkeypatch.setattr(generate, "_MOST_READINGS", 1)

    def run(*arguments, architecture="llama"):
        folder = save_checkpoint(tiny_model(architecture, max_position_embeddings=400), tmp_path)
        capsys.readouterr()
        status = main(["bench", "--work", "generate", "--model", str(folder), "--device", "cpu", *arguments])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3.5"])
def test_each_cache_is_timed_and_compared_at_each_length(bench, architecture):
    status, out, _ = bench("--tokens", "20,400", "--json", architecture=architecture)
    report = json.loads(out)
    divergences = {(t["name"], t["tokens"]): t["kl_divergence"] for t in report["longfold"] + report["peers"]}
    longest = 400 - generate.NEW_TOKENS
    assert status == 0
    assert divergences.keys() == {(n, t) for n in ("f16", "int4", "DynamicCache", "StaticCache") for t in (20, longest)}
    assert max(value for key, value in divergences.items() if key != ("int4", longest)) < 1e-5
    assert divergences["int4", longest] > 1e-5


def test_the_table_has_a_row_for_each_cache(bench):
    status, out, _ = bench("--tokens", "20", "--formats", "tq4", "--dtype", "bf16")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines() if " 20 " in line] == ["tq4", "DynamicCache", "StaticCache"]


@pytest.mark.parametrize("name", ["f16", "int4"])
def test_wrong_attention_stops_the_run(bench, monkeypatch, name):
    step = _batch.Batch.step
    # `enable` would catch it too, were it wrong in a cache that measures nothing, as that of its own check is.
    monkeypatch.setattr(
        _batch.Batch, "step", lambda batch, *rest: (2 if batch.contents.damage else 1) * step(batch, *rest)
    )
    status, out, err = bench("--tokens", "20", "--formats", name)
    assert (status, out) == (1, "")
    assert f"predictions with {name}" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tokens", "401"], "400-token context"),
        (["--heads", "4"], "--heads is only for"),
        (["--no-peers"], "--no-peers"),
    ],
)
def test_a_wrong_option_gets_one_line(bench, arguments, message):
    status, out, err = bench(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err

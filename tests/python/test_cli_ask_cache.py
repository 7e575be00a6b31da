"""`longfold ask --cache` and `--memory-budget`."""

import json

import pytest
from cli_support import TEXT, assert_refused
from tiny_models import save_checkpoint, tiny_model


@pytest.fixture
def ask(longfold, model_folder, document):
    def run(*options, question="Who?", model=model_folder):
        common = "--model", model, "--device", "cpu", "--max-new-tokens", 5, "--json"
        status, out, err = longfold("ask", document, question, *common, *options)
        assert status == 0, err
        return json.loads(out), err

    return run


@pytest.mark.parametrize("options", [[], ["--memory-budget", "250kB"]], ids=str)
def test_a_second_question_skips_the_document(ask, tmp_path, options):
    path = tmp_path / "cache"
    assert ask("--cache", path, *options)[0]["reused_tokens"] == 0
    written = path.stat().st_mtime_ns
    question = "Why? " * 40
    second, remarks = ask("--cache", path, *options, question=question)
    assert second["reused_tokens"] == 1 + len(TEXT.encode())
    assert "Reusing" in remarks
    assert path.stat().st_mtime_ns == written
    fresh = ask("--cache", tmp_path / "new", *options, question=question)[0]
    # After a load, errors are measured in stretches that begin where the file ends.
    errors = pytest.approx(fresh["layer_errors"], rel=0.2)
    assert second == fresh | {"reused_tokens": second["reused_tokens"], "layer_errors": errors}


@pytest.mark.parametrize(("architecture", "kept"), [("llama", 256), ("mistral", 0), ("qwen3.5", 0)])
def test_a_changed_text_is_read_again_from_the_change(ask, document, tmp_path, architecture, kept):
    model, options = save_checkpoint(tiny_model(architecture), tmp_path / "model"), ["--format", "f16"]
    document.write_text("a" * 900)
    ask("--cache", tmp_path / "cache", *options, model=model)
    document.write_text("a" * 300 + "b" * 500)
    changed, remarks = ask("--cache", tmp_path / "cache", *options, model=model)
    assert (changed["reused_tokens"], "The text differs" in remarks) == (kept, True)
    assert changed["answer"] == ask(*options, model=model)[0]["answer"]
    assert ask("--cache", tmp_path / "cache", *options, model=model)[0]["reused_tokens"] == 801


def test_the_cache_may_be_a_link_to_a_file_to_come(ask, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "cache")
    assert [ask("--cache", tmp_path / "link")[0]["reused_tokens"] > 0 for _ in range(2)] == [False, True]


def test_another_model_or_format_is_noticed(ask, tmp_path):
    path, other = tmp_path / "cache", save_checkpoint(tiny_model(seed=1), tmp_path / "other")
    ask("--cache", path)
    for options, message in [([], "another model"), (["--format", "int8"], '"int4" in the file and "int8"')]:
        result, remarks = ask("--cache", path, *options, model=other)
        assert (result["reused_tokens"], message in remarks) == (0, True)


def test_a_file_that_is_not_a_sound_cache_is_left_alone(ask, longfold, model_folder, document, tmp_path):
    path = tmp_path / "cache"
    ask("--cache", path)
    whole = path.read_bytes()
    for content, message in [
        (TEXT.encode(), "not a saved"),
        (whole[:-9], "cut short"),
        (whole[:-9] + bytes(9), "damaged"),
    ]:
        path.write_bytes(content)
        assert_refused(longfold("ask", document, "Who?", "--model", model_folder, "--cache", path), message)
        assert path.read_bytes() == content
    assert_refused(longfold("ask", document, "Who?", "--cache", tmp_path / "absent" / "cache"), "cannot write")


def test_a_budget_prints_its_plan_and_is_kept(ask, longfold, model_folder, document):
    result, remarks = ask("--memory-budget", "150kB")
    assert "of 150.0 kB" in remarks
    assert result["cache_bytes"] <= 150_000
    assert all(keys in remarks for keys, _ in result["layer_formats"])
    arguments = document, "--model", model_folder, "--memory-budget"
    assert_refused(longfold("ask", *arguments, "10kB", "Who?"), "the smallest that can is")
    assert_refused(longfold("ask", *arguments, "1GB", "Who?", "--format", "int8"), "not allowed with")
    options = "--formats", "tq2", "--scored-tokens", 8, "--needles", 0, "--json"
    status, out, _ = longfold("eval", *arguments, "150kB", *options)
    planned = json.loads(out)["results"][-1]
    assert (status, planned["cache"]) == (0, "150.0 kB budget")
    assert planned["cache_bytes"] <= 150_000


@pytest.mark.filterwarnings("always")
def test_a_ruinous_format_gets_one_line_of_warning(ask, tmp_path):
    sharp = save_checkpoint(tiny_model(initializer_range=0.3), tmp_path / "sharp")
    result, remarks = ask("--format", "basis-tq1", model=sharp)
    assert max(result["layer_errors"]) > 0.4
    (line,) = (line for line in remarks.splitlines() if line.startswith("longfold: warning: basis-tq1 changes"))
    assert line.endswith("suffer; use a format with more bits, or a larger --memory-budget.")


def test_the_advice_for_values_beyond_f16_can_be_followed(ask, longfold, document, tmp_path):
    model = tiny_model()
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e5
    folder = save_checkpoint(model, tmp_path / "model")
    assert_refused(longfold("ask", document, "Who?", "--model", folder, "--device", "cpu"), "use dtype bf16")
    assert ask("--dtype", "bf16", model=folder)[0]["answer_tokens"] == 5

"""The `longfold` command and the demo, on a small random model in a local folder."""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from cli_support import CAPTURE, TEXT, assert_refused, result_of
from tiny_models import save_checkpoint, tiny_model

import longfold as lf
from longfold._evaluation import settings
from longfold.cli import demo
from longfold.cli.answers import _PrintingStreamer
from longfold.cli.models import Checkpoint, ModelUnavailableError
from longfold.cli.verdict import smallest_safe


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("command", [[], ["ask"], ["eval"], ["bench"], ["devices"]], ids=str)
def test_help_has_examples_that_parse(longfold, monkeypatch, command):
    status, out, _ = longfold(*command, "--help")
    examples = [line for line in out.partition("examples:")[2].splitlines() if line.strip().startswith("longfold")]
    assert status == 0
    assert examples
    monkeypatch.setattr("longfold.cli.run_command", lambda args: 0)
    assert [longfold(*shlex.split(example, comments=True)[1:])[0] for example in examples] == [0] * len(examples)


def test_the_version_is_the_packages(longfold):
    assert longfold("--version")[1] == f"longfold {lf.__version__}\n" == f"longfold {version('longfold')}\n"


def test_devices(longfold):
    expected = [{"id": d.id, "backend": d.backend, "name": d.name, "is_software": d.is_software} for d in lf.devices()]
    assert result_of(longfold("devices", "--json")) == expected
    assert all(device["id"] in longfold("devices")[1] for device in expected)


def test_devices_can_be_checked(longfold, monkeypatch):
    assert result_of(longfold("devices", "--json", "--check"))[0]["check"] == "passed"
    checked = [each for each in result_of(longfold("devices", "--json", "--check", "webgpu")) if "check" in each]
    assert [(each["backend"], each["check"]) for each in checked] == [("webgpu", "passed")]

    def fail(_):
        raise lf.DeviceError("decode is wrong")

    monkeypatch.setattr(lf.Device, "self_test", fail)
    status, out, err = longfold("devices", "--check", "cpu")
    assert (status, "decode is wrong" in out, err) == (1, True, "longfold: the check failed on cpu\n")


def test_a_question_in_another_encoding_is_refused(longfold, document):
    assert_refused(longfold("ask", document, "caf\udce9?"), "not valid text")


def test_a_full_disk_gets_one_line():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "longfold", "devices", "--json"]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert_refused((process.returncode, "", process.stderr), "No space left")


@pytest.mark.parametrize("module", ["numpy", "rich"])
def test_ctrl_c_during_the_first_imports_prints_no_traceback(module):
    script = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
sys.addaudithook(lambda event, details: event == "import" and details[0] == "{module}" and signal.raise_signal(2))
runpy.run_module("longfold", run_name="__main__")
"""
    process = python("-c", script, "devices")
    assert (process.returncode, process.stdout, process.stderr) == (130, "", "")


def test_without_pytorch_only_the_model_commands_are_lost(document):
    script = "import sys; sys.modules.update(torch=None, transformers=None); from {} import main; sys.exit(main())"
    command = ("-c", script.format("longfold.cli"))
    assert "cpu" in python(*command, "devices").stdout
    assert "examples:" in python(*command, "bench", "--help").stdout
    asked = python(*command, "ask", document, "Who?")
    assert_refused((asked.returncode, asked.stdout, asked.stderr), "pip install 'longfold[transformers]'")
    assert (
        json.loads(python("-c", script.format("longfold.cli.demo"), "--json", "--capture", CAPTURE).stdout)["source"]
        == "capture"
    )


def test_ask_gives_the_models_own_answer(longfold, model_folder, document):
    checkpoint = Checkpoint(str(model_folder))
    chat = [{"role": "user", "content": f"{TEXT}\n\nAnswer from the text above. Who?"}]
    inputs = checkpoint.tokenizer.apply_chat_template(chat, return_tensors="pt")
    prompt_tokens = inputs["input_ids"].shape[1]
    expected = tiny_model().generate(inputs["input_ids"], max_new_tokens=8)[0, prompt_tokens:]

    ask = ("ask", document, "Who?", "--model", model_folder, "--max-new-tokens", 8, "--json")
    exact, compressed = result_of(longfold(*ask, "--format", "f16")), result_of(longfold(*ask))
    assert exact["answer"] == checkpoint.tokenizer.decode(expected, skip_special_tokens=True)
    assert (exact["prompt_tokens"], exact["answer_tokens"], exact["finished"]) == (prompt_tokens, 8, False)
    assert compressed["format"] == "int4"
    assert compressed["cache_bytes"] < exact["cache_bytes"]

    document.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    assert result_of(longfold(*ask)) == compressed


def test_ask_says_when_the_context_cuts_the_answer(longfold, model_folder, document):
    document.write_text("x" * 985)
    status, _, err = longfold("ask", document, "Who?", "--model", model_folder)
    assert status == 0
    assert "cut short after 3 tokens by the end of the model's context" in err


def test_special_tokens_in_a_text_stay_text(model_folder):
    checkpoint = Checkpoint(str(model_folder))
    end = checkpoint.tokenizer.convert_tokens_to_ids("<|end|>")
    assert end not in checkpoint.encode("a <|end|> b")
    assert checkpoint.frame_question("<|end|>?")[1].count(end) == 1


def test_an_answer_streams_and_cannot_drive_the_terminal(model_folder, capsys):
    checkpoint = Checkpoint(str(model_folder))
    streamer = _PrintingStreamer(checkpoint.tokenizer)
    capsys.readouterr()
    for token in checkpoint.encode("[bold]tea\x1b[2J\r 世界 and"):
        streamer.put(torch.tensor([token]))
    before_the_end = capsys.readouterr().out
    streamer.end()
    assert before_the_end.startswith("[bold]tea")
    assert before_the_end + capsys.readouterr().out == "[bold]tea\\x1b[2J\\r 世界 and\n"


def test_eval(longfold, model_folder, document):
    command = ("eval", document, "--model", model_folder, "--scored-tokens", 16, "--formats", "f16,int8,int8/int4,tq2")
    report = result_of(longfold(*command, "--needles", 2, "--json"))
    rows = report["results"]
    assert (report["tokens"], report["scored_tokens"]) == (len(TEXT.encode()), 16)
    assert (report["needles"], report["cold_share"]) == (2, 256 / 464)  # The last scored token follows four cold pages.
    assert [row["cache"] for row in rows] == ["transformers", "f16", "int8", "int8/int4", "tq2"]
    assert rows[0]["cache_bytes"] == report["tokens"] * 2 * 2 * 2 * 16 * 4  # Layers, K and V, heads, dim, f32.
    assert (rows[0]["kl_divergence"], rows[0]["top1_agreement"]) == (0, 1)
    for better, worse in itertools.pairwise(rows):
        assert better["kl_divergence"] < worse["kl_divergence"]
        assert better["bytes_per_token"] > worse["bytes_per_token"]
    assert all(row["decode_tokens_per_second"] > 0 and row["needle_retrieval"] == 0 for row in rows)

    table = longfold(*command, "--needles", 0)[1]  # Which changes no other figure.
    assert all(f"{row['kl_divergence']:.2e}" in table and f"{row['perplexity']:#.4g}" in table for row in rows[1:])
    assert " transformers " in table  # Not folded.
    assert table.splitlines()[-1].startswith("The smallest of these formats that is safe for this model is int8")
    assert "At least 55% of each scored token's context is compressed" in table


def test_eval_pools_texts_and_adds_rows_for_chunks_and_outliers(longfold, model_folder, document):
    command = ("eval", "--model", model_folder, "--tokens", 460, "--scored-tokens", 32, "--formats", "tq3")
    command += ("--hot-tokens", 64, "--needles", 0, "--prefill-chunk-size", 100, "--outliers", "1:3x4", "--json")
    both, *alone = (result_of(longfold(*command, *texts)) for texts in ([document, "--built-in"], [], [document]))
    assert both["texts"] == ["the built-in text", str(document)]
    assert [row["cache"] for row in both["results"]] == ["transformers", "tq3", "tq3 in chunks", "tq3 1:3x4"]
    assert len({row["kl_divergence"] for row in both["results"]}) == 4
    for row, *own in list(zip(both["results"], *(each["results"] for each in alone), strict=True))[1:]:
        assert row["kl_by_text"] == pytest.approx([each["kl_divergence"] for each in own])
        assert row["kl_interval"][0] < row["kl_divergence"] < row["kl_interval"][1]
        assert row["kl_divergence"] == pytest.approx(sum(row["kl_by_text"]) / 2)


def test_eval_serves_a_hybrid_with_a_peer(longfold, document, tmp_path):
    folder = save_checkpoint(tiny_model("qwen3.5"), tmp_path / "model")
    command = ("eval", document, "--model", folder, "--scored-tokens", 16, "--needles", 0, "--json")
    report = result_of(longfold(*command, "--formats", "f16,tq2", "--peer", "q8_0"))
    own, f16, tq2, peer = report["results"]
    states = 2 * 4 * (4 * 16 * 24 + (2 * 2 * 16 + 4 * 24) * 4)  # Two layers' recurrences and convolutions, in f32.
    assert own["cache_bytes"] == report["tokens"] * 2 * 2 * 32 * 4 + states
    assert f16["kl_divergence"] < 1e-5
    assert f16["kl_divergence"] < peer["kl_divergence"] < tq2["kl_divergence"]
    assert states < tq2["cache_bytes"] < peer["cache_bytes"] < f16["cache_bytes"]


def test_the_smallest_safe_format_is_safe_on_each_text_in_chunks_and_for_needles():
    def row(name, size, by_text=(0.001, 0.001), high=0.002, needles=1.0):
        figures = {"kl_divergence": sum(by_text) / 2, "kl_by_text": by_text, "kl_interval": (0, high)}
        return {"cache": name, "bytes_per_token": size, "needle_retrieval": needles, **figures}

    rows = [row("transformers", 100), row("safe", 50), row("better", 50, (0, 0), needles=15 / 16)]
    rows += [row("text", 10, (0, 0.011)), row("interval", 10, high=0.011), row("needles", 10, needles=14 / 16)]
    rows += [row("chunked", 10), row("chunked in chunks", 10, high=0.02), row("a peer", 5)]
    unsafe = ["text", "interval", "needles", "chunked"]
    assert smallest_safe(rows, ["safe", "better", *unsafe])["cache"] == "better"
    assert smallest_safe(rows, unsafe) is None


def test_eval_plots_formats_and_peers(longfold, document, tmp_path):
    folder, plot = save_checkpoint(tiny_model(head_dim=64), tmp_path / "model"), tmp_path / "curve.svg"
    command = ("eval", document, "--model", folder, "--scored-tokens", 16, "--needles", 1, "--plot", plot, "--json")
    rows = result_of(longfold(*command, "--formats", "tq2,tq2+int8@1", "--peer", "q4_0,q8_0"))["results"][1:]
    assert [row["cache"] for row in rows] == ["tq2", "tq2+int8@1", "q4_0", "q8_0"]
    assert all(row["kl_divergence"] > other["kl_divergence"] for row, other in (rows[:2], rows[2:]))
    assert all(f">{row['cache']}</text>" in plot.read_text() for row in rows)


def test_a_plot_without_matplotlib_is_refused(longfold, model_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert_refused(longfold("eval", "--model", model_folder, "--plot", tmp_path / "a.png"), "longfold[plot]")


def test_a_peer_that_is_not_installed_is_reported(longfold, model_folder, monkeypatch):
    monkeypatch.setattr(settings, "find_spec", lambda name: None)
    command = ("eval", "--model", model_folder, "--scored-tokens", 2, "--formats", "int4", "--peer", "all")
    report = result_of(longfold(*command, "--peer", "quanto2:0:0:32", "--json"))
    assert (report["tokens"], report["needles"]) == (1024, 8)
    assert [row["cache"] for row in report["results"][2:-1]] == ["q8_0", "q4_0", "quanto4", "quanto2", "hqq4", "hqq2"]
    assert report["results"][-1] == {"cache": "quanto2:0:0:32", "missing": "optimum-quanto"}
    assert "pip install gguf optimum-quanto hqq" in longfold(*command)[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ask absent.txt Who?", "cannot read absent.txt: No such file"),
        ("ask . Who?", "cannot read ."),
        ("ask empty.txt Who?", "empty.txt is empty"),
        ("ask binary.dat Who?", "binary.dat is a binary file"),
        ("ask long.txt Who?", "1,024-token context"),
        ("ask notes.txt ' '", "the question is empty"),
        ("ask notes.txt", "no terminal to type one in"),
        ("ask notes.txt --json", "needs a question"),
        ("ask notes.txt nots.pdf", "cannot read nots.pdf"),
        ("ask notes.txt Who likes tea?", "there is no file Who; if that word is part of the question"),
        ("ask notes.txt .", "cannot read .: Is a directory"),
        ("ask notes.txt Who? --dtype f64", "invalid choice"),
        ("ask notes.txt Who? --format int5", "unknown format 'int5'; the formats are f16"),
        ("ask notes.txt Who? --format int4/", "unknown format ''"),
        ("ask notes.txt Who? --device abacus", "abacus"),
        ("ask notes.txt Who? --max-new-tokens 0", "at least 1"),
        ("ask '[red]a\x1b[2J\nb' Who?", "[red]a\\x1b[2J b"),
        ("eval empty.txt", "empty.txt is empty"),
        ("eval long.txt", "pass --tokens 1024"),
        ("eval --tokens 1025", "1,024-token context"),
        ("eval notes.txt --tokens 1000", "notes.txt has 466"),
        ("eval --tokens 400", "only 20% of a scored token's context"),
        ("eval --scored-tokens 5000", "only 0%"),
        ("eval --outliers 3", "expected RoPE pairs and a factor"),
        ("eval --outliers 3x10", "a power of two"),
        ("eval --needles 33", "at most 32"),
        ("eval --needles 32", "no room for 32 needles"),
        ("eval --formats int4+int8", "expected +FORMAT@LAYERS"),
        ("eval --formats int4+int8@2", "layers are 0 to 1"),
        ("eval --formats int4+int8@0+f16@1:0", "names a layer twice"),
        ("eval --plot curve.txt", "must end in one of .png"),
        ("eval --plot absent/curve.png", "cannot write absent/curve.png"),
        ("eval --peer q4_0", "a multiple of 32, not 16"),
        ("eval --peer q4_0:0:0:32", "has no settings"),
        ("eval --formats int4,q4_0", "unknown format 'q4_0'"),
        ("eval --peer gguf", "unknown peer 'gguf'"),
        ("eval --peer hqq4:0:-1:64", "the axes of hqq"),
        ("eval --peer hqq4:0:1", "KEY_AXIS:VALUE_AXIS:GROUP_SIZE"),
        ("eval --peer hqq4:0:1:48", "group size"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(longfold, model_folder, document, monkeypatch, command, message):
    monkeypatch.chdir(document.parent)
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("the weights were loaded"))
    document.with_name("empty.txt").touch()
    document.with_name("binary.dat").write_bytes(bytes(range(256)))
    document.with_name("long.txt").write_text(TEXT * 1000, encoding="utf-8")
    assert_refused(longfold(*shlex.split(command), "--model", model_folder), message)


def test_without_the_hub_only_a_downloaded_model_is_opened(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ModelUnavailableError, match="not on this machine, and HF_HUB_OFFLINE is set"):
        Checkpoint("owner/tiny")
    download, commit = tmp_path / "models--owner--tiny", "0" * 40
    shutil.copytree(model_folder, download / "snapshots" / commit)
    (download / "refs").mkdir()
    (download / "refs" / "main").write_text(commit)
    assert Checkpoint("owner/tiny").load("f32").config.model_type == "llama"


def test_a_model_that_cannot_be_used_is_refused(longfold, model_folder, document, tmp_path):
    def ask(folder):
        return longfold("ask", document, "Who?", "--model", folder)

    def copy_of_model(name):
        return shutil.copytree(model_folder, tmp_path / name)

    assert_refused(ask(tmp_path / "absent"), "no such folder")
    assert_refused(ask(save_checkpoint(tiny_model("diffllama"), tmp_path / "other")), "attends twice")

    cut = copy_of_model("cut")
    os.truncate(cut / "model.safetensors", 1000)
    assert_refused(ask(cut), f"cannot load {cut}")

    shallow = copy_of_model("shallow")
    tiny_model(num_hidden_layers=3).config.save_pretrained(shallow)
    assert_refused(ask(shallow), "no weights for model.layers.2")

    wordless = tmp_path / "wordless"
    tiny_model("gpt2").save_pretrained(wordless)
    assert_refused(ask(wordless), "tokenizer")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_sees_progress_and_ctrl_c_ends_cleanly(tmp_path):
    folder = save_checkpoint(tiny_model(max_position_embeddings=32768), tmp_path)
    command = ["-m", "longfold", "eval", "--model", folder, "--tokens", "32768", "--scored-tokens", "32000"]
    command += ["--needles", "0"]
    screen, terminal = os.openpty()
    process = subprocess.Popen(
        [sys.executable, *command],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509  Background jobs ignore it.
    )
    os.close(terminal)
    shown, interrupted = b"", False
    with process, contextlib.suppress(OSError):  # Linux reports the end of a terminal's output as an error.
        while output := os.read(screen, 4096):
            shown += output
            if b"/32001" in shown and not interrupted:
                process.send_signal(signal.SIGINT)
                interrupted = True
    os.close(screen)
    assert process.returncode == 130
    assert b"Interrupted." in shown
    assert b"Traceback" not in shown
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l")  # The cursor is visible again.


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "longfold", "devices", "--json"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


def test_the_demo_takes_the_first_model_that_can_be_had(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_MODELS", (str(tmp_path / "absent"), str(model_folder)))
    assert demo.main([]) == 0
    out, err = capsys.readouterr()
    assert "cannot load" in err
    assert "Answer, from the int4 cache:" in out
    assert f"{model_folder} in f32, 1,024 tokens" in out
    names = [line.split()[0] for line in out.splitlines() if line.rstrip().endswith("%")]
    assert names[-6:] == ["transformers", "f16", "int8", "int4", "tq4", "tq3"]


def test_the_demo_falls_back_on_the_capture_without_retrying(tmp_path):
    requests = []

    class BrokenHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(503)

        def do_GET(self):
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), BrokenHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        run = python(
            *("-m", "longfold.cli.demo", "--json", "--capture", CAPTURE),
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HOME=str(tmp_path),
            HF_HUB_CACHE=str(tmp_path),
            HF_HUB_OFFLINE="0",
            no_proxy="127.0.0.1",
        )
        hub.shutdown()

    assert run.returncode == 0
    assert len(requests) == len(demo._MODELS)
    assert "status 503" in run.stderr
    assert "No model can be had" in run.stderr
    errors = {row["cache"]: row["attention_error"] for row in json.loads(run.stdout)["results"]}
    assert errors["f16"] < 1e-4 < errors["int8"] < min(errors["int4"], errors["tq4"])
    assert max(errors["int4"], errors["tq4"]) < errors["tq3"]

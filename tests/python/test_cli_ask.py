"""`longfold ask`: several documents, conversations, and where the model runs."""

import io
import os
import select
import subprocess
import sys

import pytest
import torch
from cli_support import TEXT, assert_refused, result_of
from tiny_models import save_checkpoint, tiny_model

from longfold.cli.conversation import Conversation
from longfold.cli.documents import read_document
from longfold.cli.models import Checkpoint
from longfold.cli.output import CommandError
from longfold.transformers import enable


def test_several_files_and_a_pipe_are_read_under_their_names(longfold, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Zoë likes tea.\r\n".encode("utf-16"))))
    (tmp_path / "a").write_text("Ada likes coffee.")
    (tmp_path / "both").write_text("Document: the standard input\n\nZoë likes tea.\n\nDocument: a\n\nAda likes coffee.")
    options = "--model", model_folder, "--max-new-tokens", 6, "--json"
    assert result_of(longfold("ask", "-", "a", *options, "Who?")) == result_of(
        longfold("ask", "both", "Who?", *options)
    )
    assert result_of(longfold("ask", "both", "--question", "a", *options))["answer_tokens"] == 6


def test_a_closed_standard_input_is_an_empty_one(longfold, document, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert_refused(longfold("ask", "-", "Who?"), "the standard input is empty")
    assert_refused(longfold("ask", document), "no terminal")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_a_guess_and_gets_a_remark(tmp_path, capsys, encoding):
    """A small binary file can pass for it."""
    (tmp_path / "text").write_text("Zoë likes tea and cake.", encoding=encoding)
    assert read_document(tmp_path / "text") == "Zoë likes tea and cake."
    assert ("--encoding" in capsys.readouterr().err) == encoding.endswith(("le", "be"))


def test_a_named_pipe_after_the_files_is_a_document_and_no_question(longfold, model_folder, document):
    """As a shell passes `<(command)`."""
    reader, writer = os.pipe()
    os.write(writer, b"Ada likes coffee.")
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        outcome = longfold("ask", document, f"/dev/fd/{reader}", "--model", model_folder, "--json")
        assert pipe.read() == b""
    assert_refused(outcome, "needs a question")


def conversation_about(text, folder, longest=1024):
    checkpoint = Checkpoint(str(folder))
    model, start = checkpoint.load("f32"), checkpoint.frame_question("?")[0] + checkpoint.encode(text)
    conversation = Conversation(
        checkpoint, model, enable(model, "f16", dtype="f32", hot_tokens=1024), start, longest, 8
    )
    conversation.read_documents("it", None)
    return conversation


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_a_conversation_reads_its_documents_once_and_remembers_its_turns(tmp_path, architecture):
    conversation = conversation_about(TEXT, save_checkpoint(tiny_model(architecture), tmp_path))
    encode, prompt = conversation.checkpoint.tokenizer.encode, []
    for words in (f"{TEXT}\n\nAnswer from the text above. Who?", "Why?", "When?"):
        held = max(len(prompt) - 2, len(conversation.start))
        prompt += encode(f"<|user|>{words}<|end|>")
        expected = (
            tiny_model(architecture).generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :].tolist()
        )
        assert conversation.answer(words.split()[-1], stream=False).token_ids == expected
        assert conversation.cache.reused_tokens == held
        prompt += expected + encode("<|end|>")


def test_a_conversation_that_outgrows_the_context_drops_its_oldest_turns(model_folder, capsys):
    conversation = conversation_about(TEXT, model_folder, longest=len(TEXT.encode()) + 70)
    for question in ("One?", "Two?", "Three?"):
        conversation.answer(question, stream=False)
    assert [question for question, _ in conversation.turns] == ["Two?", "Three?"]
    assert "only 1 of the earlier questions" in capsys.readouterr().err
    assert conversation.cache.reused_tokens >= len(conversation.start)
    with pytest.raises(CommandError, match="too long to fit"):
        conversation.answer("Why? " * 20, stream=False)
    assert len(conversation.turns) == 2


def test_a_terminal_holds_a_conversation_about_a_pipe(model_folder):
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "longfold", "ask", "-", "--model", model_folder, "--max-new-tokens", "3"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=terminal, stderr=subprocess.PIPE) as process:
        os.close(terminal)
        process.stdin.write(TEXT.encode())
        process.stdin.close()
        for typed in (b"Who?\n", b"\n", b"Why?\n", b"\x04"):
            shown = b""
            while not shown.endswith(b"> "):
                assert select.select([screen], [], [], 300)[0]
                shown += os.read(screen, 4096)
            os.write(screen, typed)
        remarks = process.stderr.read().decode()
    os.close(screen)
    assert (process.returncode, remarks.count("cut short after 3 tokens")) == (0, 2), remarks


@pytest.mark.parametrize(
    ("saved", "has_bf16", "asked", "expected"),
    [
        (torch.bfloat16, True, "auto", "bf16"),
        (torch.bfloat16, False, "auto", "f32"),
        (torch.float16, True, "auto", "f32"),
        (torch.bfloat16, True, "float32", "f32"),
        (torch.float32, False, "bfloat16", "bf16"),
    ],
    ids=str,
)
def test_the_type_on_a_cpu(longfold, document, tmp_path, monkeypatch, saved, has_bf16, asked, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    folder = save_checkpoint(tiny_model().to(saved), tmp_path / "model")
    options = "--model", folder, "--device", "cpu", "--dtype", asked, "--max-new-tokens", 1, "--json"
    result = result_of(longfold("ask", document, "Who?", *options))
    assert (result["dtype"], result["model_device"]) == (expected, "cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU, or PyTorch was built without CUDA")
@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_on_cuda_both_commands_use_the_gpu_and_the_checkpoints_type(longfold, document, tmp_path, architecture):
    model = "--model", save_checkpoint(tiny_model(architecture).half(), tmp_path / "model")
    ask = "ask", document, "Who?", *model, "--format", "f16", "--max-new-tokens", 4, "--json"
    scores = "eval", document, *model, "--formats", "int8,int4", "--scored-tokens", 32, "--needles", 1, "--json"
    scores += "--hot-tokens", 32
    for result in (result_of(longfold(*ask)), report := result_of(longfold(*scores))):
        assert (result["dtype"], result["model_device"]) == ("f16", "cuda:0")
    answers = [result_of(longfold(*ask, "--dtype", "f32", "--device", each))["answer"] for each in ("cuda", "cpu")]
    assert answers[0] == answers[1]
    on_cpu = result_of(longfold(*scores, "--device", "cpu"))
    assert report["results"][2]["kl_divergence"] == pytest.approx(on_cpu["results"][2]["kl_divergence"], rel=0.5)

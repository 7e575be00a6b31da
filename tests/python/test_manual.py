"""The README's and the manual's snippets and links. A page's snippets run in order, as one program."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from manual_mains import MAINS
from native_support import ROOT, build, run
from tiny_models import random_tokens, save_checkpoint, tiny_model

import longfold as lf
import longfold.distributed
import longfold.transformers
from longfold.cli import _parse

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return [page for page in PAGES if snippets(page, language)]


def givens(page):
    """The names that a page leaves to its reader."""
    model, tokens = tiny_model(), random_tokens(1, 300)
    q, k, v = torch.randn(1, 48, 128).split([32, 8, 8], dim=1)
    names = {"lf": lf, "longfold": longfold, "torch": torch, "model": model, "tokens": tokens}
    names |= {"inputs": {"input_ids": tokens, "max_new_tokens": 2}, "q": q, "k": k, "v": v, "x": np.float32(k)}
    if page == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no CUDA GPU, or PyTorch was built without CUDA")
        names |= {name: names[name].cuda().half() for name in "qkv"}
    if page == "files":
        names |= {"document": {"input_ids": tokens[:, :280]}, "document_and_question": names["inputs"]}
        names["cache"] = lf.Cache(1, 8, 128)
        names["seq"] = names["cache"].sequence()
        names["seq"].append(0, k, v)
    return names


@pytest.fixture
def one_rank(monkeypatch):
    """What torchrun would set. Port 0 lets the store take any that is free."""
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    for name, value in (variables | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("error::FutureWarning", "error::DeprecationWarning:longfold")
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("page", pages_with("python"))
def test_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = givens(page)
    for snippet in snippets(page, "python"):
        try:
            exec(compile(snippet, PAGES[page].name, "exec"), names)
        except OSError as error:
            if "from_pretrained" not in snippet:
                raise
            pytest.skip(f"the model cannot be downloaded: {error}")


def test_the_readme_prints_no_warning(tmp_path):
    """In a process of its own, since libraries give some warnings only once, and through their logs."""
    lines = ["from transformers import pipeline", "chat = pipeline('text-generation', sys.argv[1], device='cpu')"]
    script = "\n".join(["import sys", *lines, "model = chat.model", *snippets("README", "python")])
    script += "model.generate(**chat.tokenizer('tea ' * 80, return_tensors='pt'), max_new_tokens=2)"
    folder = save_checkpoint(tiny_model(initializer_range=0.02), tmp_path)
    variables = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    process = subprocess.run([sys.executable, "-c", script, folder], env=variables, capture_output=True, check=False)
    assert (process.returncode, process.stderr) == (0, b"")


def test_cpp_c_and_cmake(prefix, tmp_path):
    sources = [f"{page}.{language}" for language in ("cpp", "c") for page in pages_with(language)]
    assert sorted(sources) == sorted(MAINS)
    project = ["cmake_minimum_required(VERSION 3.25)", "project(manual C CXX)"]
    for source in sources:
        page, language = source.split(".")
        (tmp_path / source).write_text("".join(snippets(page, language)) + MAINS[source])
        linking = snippets("native", "cmake") + snippets(page, "cmake")
        project += [
            line.replace("(app ", f"({page}_{language} ") for line in [f"add_executable(app {source})", *linking]
        ]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(project))
    tree = build(tmp_path, tmp_path / "build", prefix)
    for source in sources:
        run(tree / source.replace(".", "_"))


def test_commands_parse():
    lines = [line for page in PAGES for snippet in snippets(page, "sh") for line in snippet.splitlines()]
    (formats,) = (line.removeprefix("formats=") for line in lines if line.startswith("formats="))
    commands = [line.replace("$formats", formats) for line in lines if line.startswith("longfold ")]
    assert len(commands) > 20
    for command in commands:
        assert _parse(shlex.split(command, comments=True)[1:]).run


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = "".join(PAGES[page].read_text().split("```")[::2])
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"

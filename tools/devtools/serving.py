"""The tests of the vLLM plug-in. vLLM pins its own PyTorch, so they have an environment of their own."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from devtools import builds
from devtools.process import BUILD, ROOT, announce, exclusive, run

_FOLDER = BUILD / "vllm"
_PYTHON = _FOLDER / "venv/bin/python"
_UV = _FOLDER / "venv/bin/uv"


def run_tests(arguments: Sequence[str]) -> None:
    _install()
    variables = os.environ | {"OMP_NUM_THREADS": "1", "VLLM_CACHE_ROOT": str(_FOLDER / "cache")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Each of ten processes would compile vLLM and PyTorch anew.

    def pytest(options: Sequence[str]) -> None:
        run("the tests of the vLLM plug-in", [_PYTHON, "-m", "pytest", "tests/vllm", *options], env=variables)

    # Each half keeps about one core busy.
    with_processes = "test_server or two_ranks"
    halves = [["-q", "-k", with_processes], ["-q", "-k", f"not ({with_processes})"]]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(pytest, [arguments] if arguments else halves))


def _install() -> None:
    """As a user would: the wheel, with its extra. uv installs vLLM's 200 packages several times as fast as pip."""
    wheel = builds.build_wheel(ROOT / "dist")
    with exclusive("vllm"):
        if not (_PYTHON.exists() and _UV.exists()):
            announce("Installing vLLM (a large download the first time)")
            run("making vLLM's environment", [sys.executable, "-m", "venv", "--clear", _FOLDER / "venv"])
            run("installing uv", [_PYTHON, "-m", "pip", "install", "--quiet", "uv"])
        install: list[str | Path] = [_UV, "pip", "install", "--quiet", "--system-certs", "--python", _PYTHON]
        run("installing vLLM", [*install, "--reinstall-package=longfold", f"{wheel}[vllm]", "pytest"])

"""The tests of the vLLM plug-in. vLLM pins its own PyTorch, so they have an environment of their own."""

import os
import sys
from collections.abc import Sequence

from devtools import builds, environment, installer
from devtools.process import BUILD, ROOT, Receipt, announce, exclusive, run

_FOLDER = BUILD / "vllm"
_PYTHON = _FOLDER / "venv/bin/python"


def install_vllm() -> None:
    """This is mostly a download, and needs no build."""
    wanted = [*environment.read_pyproject()["project"]["optional-dependencies"]["vllm"], "pytest"]
    receipt = Receipt(_FOLDER / "venv/vllm.receipt", wanted)
    with exclusive("vllm"):
        if receipt.is_current() and _PYTHON.exists():
            return
        announce("Installing vLLM (a large download the first time)")
        run("making vLLM's environment", [sys.executable, "-m", "venv", "--clear", _FOLDER / "venv"])
        installer.install("installing vLLM", _PYTHON, wanted)
        receipt.write()


def run_tests(arguments: Sequence[str]) -> None:
    """They keep one core busy. A second process would spend half a minute on importing vLLM again."""
    install_vllm()
    wheel = builds.build_wheel(ROOT / "dist")
    with exclusive("vllm"):  # As a user would: the wheel, with its extra.
        installer.install(
            "installing Longfold beside vLLM", _PYTHON, ["--reinstall-package=longfold", f"{wheel}[vllm]"]
        )
    variables = os.environ | {"OMP_NUM_THREADS": "1", "VLLM_CACHE_ROOT": str(_FOLDER / "cache")}
    run("the tests of the vLLM plug-in", [_PYTHON, "-m", "pytest", "-q", "tests/vllm", *arguments], env=variables)

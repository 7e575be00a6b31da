"""Builds the wheel, and tries it as a user would: in a bare environment, outside the checkout."""

import os
import sys
import tempfile
import zipfile
from pathlib import Path

from devtools import builds, environment
from devtools.process import ROOT, DevError, announce, run

_SAVE_A_MODEL = "import sys, pathlib, tiny_models as t; t.save_checkpoint(t.tiny_model(), pathlib.Path(sys.argv[1]))"


def build_and_try() -> None:
    wheel = builds.build_wheel(ROOT / "dist")
    _check_contents(wheel)
    announce(f"Trying {wheel.name}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
        run("making an environment", [sys.executable, "-m", "venv", folder / "venv"])
        run("installing the wheel", [folder / "venv/bin/pip", "install", "--quiet", wheel], env=variables)
        command = folder / "venv/bin/longfold"
        run("the self-test without PyTorch", [command, "devices", "--check", "cpu"], env=variables)

        # It borrows PyTorch and Transformers, which are gigabytes. The editable Longfold beside them stays off.
        (packages,) = folder.glob("venv/lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(f"{environment.SITE_PACKAGES}\n")
        tests = {"PYTHONPATH": str(ROOT / "tests/python")}
        run(
            "saving a model",
            [environment.PYTHON, "-c", _SAVE_A_MODEL, folder],
            env=variables | tests,
            output="on_failure",
        )
        (folder / "text.txt").write_text("Ada wrote the first program. " * 20)
        options = ["--model", name, "--device", "cpu", "--max-new-tokens", "4", "--json"]
        run("longfold ask", [command, "ask", folder / "text.txt", "Who?", *options], env=variables, output="on_failure")


def _check_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        if missing := {"longfold/py.typed", "longfold/_core.pyi"} - set(names):
            raise DevError(f"the wheel lacks {min(missing)}")
        if telling := [name for name in names if os.fsencode(f"{ROOT}/") in archive.read(name)]:
            raise DevError(f"the wheel's {telling[0]} holds the path of this checkout")

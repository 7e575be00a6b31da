"""Builds the packages, and tries them as a user would: in a bare environment, outside the checkout."""

import os
import sys
import tempfile
import zipfile
from pathlib import Path

from devtools import builds, environment
from devtools.process import ROOT, DevError, announce, run

_SAVE_A_MODEL = "import sys, pathlib, tiny_models as t; t.save_checkpoint(t.tiny_model(), pathlib.Path(sys.argv[1]))"
_BUILD_SDIST = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
_DIST = ROOT / "dist"


def try_wheel() -> None:
    wheel = builds.build_wheel(_DIST)
    _check_contents(wheel)
    _try_installing(str(wheel))


def try_sdist() -> None:
    builds.build_package()
    run("building the sdist", [environment.PYTHON, "-c", _BUILD_SDIST, _DIST], output="on_failure")
    _try_installing(str(max(_DIST.glob("longfold-*.tar.gz"), key=lambda path: path.stat().st_mtime)))


def try_git() -> None:
    builds.build_package()
    _try_installing(f"git+{ROOT.as_uri()}")


def _try_installing(requirement: str) -> None:
    announce(f"Trying {requirement}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
        run("making an environment", [sys.executable, "-m", "venv", folder / "venv"])
        run("installing it", [folder / "venv/bin/pip", "install", "--quiet", requirement], env=variables)
        command = folder / "venv/bin/longfold"
        run("the self-test without PyTorch", [command, "devices", "--check", "cpu"], env=variables)

        # It borrows PyTorch and Transformers, which are gigabytes. The editable Longfold beside them stays off.
        (packages,) = folder.glob("venv/lib/python*/site-packages")
        if missing := [name for name in ("py.typed", "_core.pyi") if not (packages / "longfold" / name).exists()]:
            raise DevError(f"the installed package lacks {missing[0]}")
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
        if telling := [name for name in archive.namelist() if os.fsencode(f"{ROOT}/") in archive.read(name)]:
            raise DevError(f"the wheel's {telling[0]} holds the path of this checkout")

"""Builds the packages, and tries them as a user would: in a bare environment, outside the checkout."""

import os
import re
import sys
import tempfile
import zipfile
from pathlib import Path

from devtools import builds, environment
from devtools.process import BUILD, ROOT, DevError, announce, run

_SAVE_A_MODEL = "import sys, pathlib, tiny_models as t; t.save_checkpoint(t.tiny_model(), pathlib.Path(sys.argv[1]))"
_BUILD_SDIST = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
_DIST = ROOT / "dist"
# Machine code for Ampere and Ada, Hopper, and both kinds of Blackwell. Other GPUs compile Ampere's PTX.
_ARCHITECTURES = os.environ.get("CUDAARCHS", "80;90a-real;100-real;120-real")
_CRATE = re.compile(rb"/(?:index\.crates\.io-\w+|rust/deps)/([\w-]+?)-\d+\.\d+\.\d")  # As panic messages name one.


def try_wheel() -> None:
    """The one to publish, for the Python that `PYTHON` names, or else for that of .venv."""
    builds.build_package()
    python = os.environ.get("PYTHON", sys.executable)
    settings = [f"build-dir={BUILD}/wheel-{{wheel_tag}}", f"cmake.define.CMAKE_CUDA_ARCHITECTURES={_ARCHITECTURES}"]
    announce("Building the wheel, which compiles the CUDA kernels for each kind of GPU")
    with tempfile.TemporaryDirectory() as folder:
        options = ["--no-deps", f"--wheel-dir={folder}", *(f"--config-settings={each}" for each in settings)]
        run("building the wheel", [python, "-m", "pip", "wheel", *options, ROOT], env=environment.variables())
        (built,) = Path(folder).iterdir()
        _try_installing(str(_as_manylinux(built)), python)


def try_dev_wheel() -> None:
    """From the development tree, so nothing is compiled again, and the wheel serves that tree's GPUs only."""
    with tempfile.TemporaryDirectory() as folder:
        _try_installing(str(_as_manylinux(builds.build_wheel(Path(folder)))))


def try_sdist() -> None:
    builds.build_package()
    run("building the sdist", [environment.PYTHON, "-c", _BUILD_SDIST, _DIST], output="on_failure")
    _try_installing(str(max(_DIST.glob("longfold-*.tar.gz"), key=lambda path: path.stat().st_mtime)))


def try_git() -> None:
    builds.build_package()
    _try_installing(f"git+{ROOT.as_uri()}")


def _as_manylinux(built: Path) -> Path:
    """Puts the wheel in dist/, under the oldest manylinux tag that auditwheel grants it."""
    _check_contents(built)
    repair: list[str | Path] = [environment.BIN / "auditwheel", "repair", "--wheel-dir", _DIST, built]
    run("auditwheel", repair, env=environment.variables(), output="on_failure")
    wheel = max(_DIST.glob("longfold-*manylinux*.whl"), key=lambda path: path.stat().st_mtime)
    with zipfile.ZipFile(wheel) as archive:
        # It would be missing from NOTICE, and a renamed libgomp would compete with PyTorch's.
        if added := [name for name in archive.namelist() if re.match(r"longfold\.libs/.", name)]:
            raise DevError(f"auditwheel had to add {added[0]} to the wheel")
    return wheel


def _try_installing(requirement: str, python: str = sys.executable) -> None:
    announce(f"Trying {requirement}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
        run("making an environment", [python, "-m", "venv", folder / "venv"])
        run("installing it", [folder / "venv/bin/pip", "install", "--quiet", requirement], env=variables)
        command = folder / "venv/bin/longfold"
        run("the self-test without PyTorch", [command, "devices", "--check", "cpu"], env=variables)

        # It borrows PyTorch and Transformers, which are gigabytes. The editable Longfold beside them stays off.
        (packages,) = folder.glob("venv/lib/python*/site-packages")
        if missing := [name for name in ("py.typed", "_core.pyi") if not (packages / "longfold" / name).exists()]:
            raise DevError(f"the installed package lacks {missing[0]}")
        if packages.parent.name == environment.SITE_PACKAGES.parent.name:
            (packages / "borrowed.pth").write_text(f"{environment.SITE_PACKAGES}\n")
        else:  # They are built for another Python.
            install: list[str | Path] = [folder / "venv/bin/pip", "install", "--quiet", f"{requirement}[transformers]"]
            run("installing PyTorch and Transformers", install, env=variables)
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
        crates = {name.decode() for name in _CRATE.findall(archive.read("longfold/libwgpu_native.so"))}
    if unnamed := crates - set(re.findall(r"[\w-]+", (ROOT / "NOTICE").read_text(encoding="utf-8"))):
        raise DevError(f"NOTICE lacks the crate {min(unnamed)}, which wgpu-native holds")

"""The build trees, and running their C++ tests."""

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from devtools import environment
from devtools.process import BUILD, ROOT, DevError, Receipt, announce, exclusive, run

# The editable install and the C++ tests share one tree, so that the kernels are compiled once.
RELEASE_TREE = BUILD / "release"

_CMAKE = environment.BIN / "cmake"
_RELEASE_OPTIONS = {
    "LONGFOLD_BUILD_TESTS": "ON",
    "LONGFOLD_INSTALL": "ON",
    "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
    # Always given, so that a tree which CI has built does not keep its slow kernels.
    "LONGFOLD_QUICK": os.environ.get("LONGFOLD_QUICK", "OFF"),
}


def build_package() -> None:
    """Brings .venv and its editable Longfold up to date."""
    _require_compiler()
    environment.prepare()
    with exclusive("release"):
        _install_editable()
        _compile(RELEASE_TREE, "_core")
        install: list[str | Path] = [_CMAKE, "--install", RELEASE_TREE, "--prefix", environment.SITE_PACKAGES]
        run("installing the Python module", install, output="on_failure")


def build_release(target: str = "all") -> None:
    build_package()
    with exclusive("release"):
        _compile(RELEASE_TREE, target)


def build_wheel(folder: Path) -> Path:
    """From the release tree, whose kernels are compiled already."""
    build_package()
    options = ["--quiet", "--no-build-isolation", "--no-deps", f"--wheel-dir={folder}", *_pip_settings()]
    with exclusive("release"):
        run(
            "building the wheel",
            [environment.PYTHON, "-m", "pip", "wheel", *options, ROOT],
            env=environment.variables(),
        )
    return max(folder.glob("longfold-*.whl"), key=lambda path: path.stat().st_mtime)


def build_tree(tree: Path, source: Path, options: Mapping[str, str], target: str = "all") -> None:
    """Configures and builds a tree other than the release one, which pip configures."""
    _require_compiler()
    environment.prepare_build_tools()
    with exclusive(tree.name):
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        configure: list[str | Path] = [_CMAKE, "-S", source, "-B", tree, "-G", "Ninja", *definitions]
        run(f"configuring {tree.relative_to(ROOT)}", configure, env=environment.variables(), output="on_failure")
        _compile(tree, target)


def run_ctest(
    tree: Path,
    arguments: Sequence[str] = (),
    wide_subgroups: bool = False,
    variables: Mapping[str, str] | None = None,
) -> None:
    """The run with wider subgroups stands apart: it repeats the host code, and its shaders are compiled anew."""
    arguments = ["--label-regex" if wide_subgroups else "--label-exclude", "wide_subgroups", *arguments]
    # All three long processes start at once, so that none is left to run alone at the end.
    options = ["--output-on-failure", "--no-tests=error", "--parallel=3", *arguments]
    variables = {**(variables or {}), **environment.test_variables()}
    run("the C++ tests", [environment.BIN / "ctest", "--test-dir", tree, *options], env=variables)


def _require_compiler() -> None:
    if "CXX" not in os.environ and not any(shutil.which(name) for name in ("c++", "g++", "clang++")):
        raise DevError("no C++ compiler found; install g++ 12 or newer, or name one in CXX")


def _pip_settings() -> list[str]:
    return [
        f"--config-settings=build-dir={RELEASE_TREE}",
        "--config-settings=build.targets=_core",
        *(f"--config-settings=cmake.define.{name}={value}" for name, value in _RELEASE_OPTIONS.items()),
    ]


def _install_editable() -> None:
    pyproject = environment.read_pyproject()
    settings = [*_pip_settings(), "--config-settings=install.strip=false"]
    metadata = json.dumps([pyproject["project"], pyproject["tool"]["scikit-build"]])
    # The editable install maps each module to its file, so it goes stale when one is added, moved or removed.
    modules = sorted(str(path) for path in (ROOT / "python" / "longfold").rglob("*.py"))
    receipt = Receipt(environment.VENV / "longfold.receipt", [*settings, metadata, *modules])
    if receipt.is_current() and (RELEASE_TREE / "build.ninja").exists():
        return
    announce("Building and installing Longfold")
    # An isolated build's tools would vanish after it, and the tree could not be built again.
    options = ["--quiet", "--no-build-isolation", "--no-deps", *settings]
    run(
        "building Longfold",
        [environment.PYTHON, "-m", "pip", "install", *options, "--editable", ROOT],
        env=environment.variables(),
    )
    receipt.write()


def _compile(tree: Path, target: str) -> None:
    progress = [] if sys.stderr.isatty() else ["--quiet"]
    command: list[str | Path] = [environment.BIN / "ninja", *progress, "-C", tree, target]
    # Registering the tests runs them, to list their cases, which may look for devices.
    run(f"building {tree.relative_to(ROOT)}", command, env=environment.variables(), output="stderr")

"""Formatting and static checks of the C++ and the Python."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from devtools.builds import RELEASE_TREE
from devtools.environment import BIN
from devtools.process import BUILD, ROOT, DevError, announce, run

_SOURCE_FOLDERS = ("bench", "examples", "include", "integrations", "python", "src", "tests", "tools")
_CPP_UNITS = (".cpp", ".cc")
_CPP = (*_CPP_UNITS, ".h", ".hpp", ".c", ".cu", ".cuh")
_PYTHON = (".py", ".pyi")

_PRECOMPILED_HEADER = re.compile(r" -Winvalid-pch .*?cmake_pch\.hxx(?:\\\")?(?= -o | -x )")
_CLANG_TIDY_FLAGS = (
    # Highway would otherwise have every kernel parsed and checked again for each instruction set.
    "-DHWY_COMPILE_ONLY_STATIC",
    # The commands are GCC's, and may hold warnings and optimisations that only it knows.
    "-Wno-unknown-warning-option",
    "-Wno-ignored-optimization-argument",
    "-Wno-unused-command-line-argument",
)


def sources(names: Sequence[str]) -> list[Path]:
    """The C++ and Python files at or under these paths, or all of the project's if there is none."""
    for name in names:
        if not Path(name).exists():
            raise DevError(f"no such file or folder: {name}")
    project = [path for folder in _SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    chosen = [Path(name).resolve() for name in names] or [ROOT]
    files = [path for path in _select(project, _CPP + _PYTHON) if any(map(path.is_relative_to, chosen))]
    if not files:
        raise DevError(f"none of the project's C++ or Python is in {', '.join(names)}")
    return sorted(path.relative_to(ROOT) for path in files)


def reformat(files: Sequence[Path]) -> None:
    if cpp := _select(files, _CPP):
        run("clang-format", [BIN / "clang-format", "-i", *cpp])
    if python := _select(files, _PYTHON):
        run("sorting imports", [BIN / "ruff", "check", "--quiet", "--select=I", "--fix", *python])
        run("ruff format", [BIN / "ruff", "format", "--quiet", *python])


def check(files: Sequence[Path]) -> None:
    """Runs every check that concerns these files, quick ones first, and goes on after a failure to show them all."""
    checks: dict[str, Callable[[], None]] = {}

    def add(name: str, program: str, *arguments: str | Path) -> None:
        checks[name] = partial(run, name, [BIN / program, *arguments])

    if cpp := _select(files, _CPP):
        add("clang-format", "clang-format", "--dry-run", "--Werror", *cpp)
    if python := _select(files, _PYTHON):
        add("ruff check", "ruff", "check", "--quiet", *python)
        add("ruff format", "ruff", "format", "--quiet", "--check", *python)
        add("mypy", "mypy")
    if units := _select(files, _CPP_UNITS):
        checks["clang-tidy"] = partial(_clang_tidy_release, units)

    failed = []
    for name, run_check in checks.items():
        announce(name)
        try:
            run_check()
        except DevError:
            failed.append(name)
    if failed:
        raise DevError(f"lint failed: {', '.join(failed)} (`./dev format` mends layout and import order)")


def check_integration(folder: Path, tree: Path, *flags: str) -> None:
    """Runs clang-tidy on C++ that needs another project's headers, with the commands of the tree that builds it."""
    announce("clang-tidy")
    _clang_tidy(sorted(folder.glob("*.cc")), tree, flags)


def _select(files: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    return [path for path in files if path.suffix in suffixes]


def _commands_of(tree: Path) -> list[dict[str, str]]:
    """A file that is compiled only within a larger unit gets that unit's command."""
    entries = json.loads((tree / "compile_commands.json").read_text())
    found = {entry["file"]: entry for entry in entries}
    for entry in entries:
        if "/Unity/" in entry["file"]:
            for file in re.findall(r'#include "(.+)"', Path(entry["file"]).read_text()):
                found.setdefault(file, entry | {"file": file, "command": entry["command"].replace(entry["file"], file)})
    return list(found.values())


def _prepare_clang_tidy(tree: Path) -> Path:
    """Returns a folder with the commands of a tree and the compiler's omp.h.

    PyPI's clang-tidy lacks that header, and must not see the compiler's others. It gets no precompiled header: it
    cannot read GCC's, and without one it finds a missing #include.
    """
    entries = _commands_of(tree)
    compiler = entries[0]["command"].split()[0]
    commands = json.dumps(entries, indent=0)
    header = subprocess.check_output([compiler, "-print-file-name=include/omp.h"], text=True).strip()
    folder = BUILD / "lint" / tree.name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "omp.h").write_text(f'#include "{header}"\n')
    (folder / "compile_commands.json").write_text(_PRECOMPILED_HEADER.sub("", commands))
    return folder


def _clang_tidy_release(units: Sequence[Path]) -> None:
    """A build has either src/backends/cuda or its stand-in. The integrations are checked by their own commands."""
    built = {entry["file"] for entry in _commands_of(RELEASE_TREE)}
    elsewhere = re.compile("cuda|^integrations/")
    _clang_tidy([unit for unit in units if not elsewhere.search(str(unit)) or str(ROOT / unit) in built], RELEASE_TREE)


def _clang_tidy(units: Sequence[Path], tree: Path, flags: Sequence[str] = ()) -> None:
    folder = _prepare_clang_tidy(tree)
    command: list[str | Path] = [BIN / "clang-tidy", "--quiet", "-p", folder]
    command += [f"--extra-arg={flag}" for flag in (*_CLANG_TIDY_FLAGS, *flags, f"-idirafter{folder}")]

    variables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} | os.environ  # Its syntax trees gain from huge pages.

    def is_clean(unit: Path) -> bool:
        result = subprocess.run([*command, unit], cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.stderr.write(result.stdout + result.stderr)
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(is_clean, units))
    if not all(results):
        raise DevError("clang-tidy failed")

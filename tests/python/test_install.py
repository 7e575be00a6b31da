"""The installed library from outside projects in C and C++. It installs the tree that `./dev build` has made."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has moved since its installation."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", ROOT / "build" / "release", "--component", "sdk", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_outside_projects_find_and_use_it(prefix, tmp_path):
    run("cmake", "-S", ROOT / "tests" / "install", "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "from_cpp") == "3\n"
    run(tmp_path / "from_c", "cpu", tmp_path / "sequence")
    assert str(ROOT) not in run("ldd", tmp_path / "from_c")


def test_only_the_public_api_is_exported(prefix):
    (library,) = prefix.glob("lib*/liblongfold.so")
    exported = {line[19:].partition("(")[0] for line in run("nm", "-DC", "--defined-only", library).splitlines()}
    headers = "".join(path.read_text() for path in (prefix / "include" / "longfold").iterdir())
    assert {name for name in exported if name.startswith("longfold_")} == set(re.findall(r"(longfold_\w+)\(", headers))
    words = set(re.findall(r"\w+", headers + " typeinfo name for abi cxx11")) - {"core"}
    assert {name for name in exported if not set(re.findall(r"\w+", name)) <= words} == set()

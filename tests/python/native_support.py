"""Building and running programs against the library that `./dev build` has made."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def install(folder):
    """Returns a prefix that has moved since its installation."""
    run("cmake", "--install", ROOT / "build" / "release", "--component", "sdk", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def build(source, tree, prefix):
    run("cmake", "-S", source, "-B", tree, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tree)
    return tree

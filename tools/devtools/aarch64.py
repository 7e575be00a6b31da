"""Cross-compiling for 64-bit Arm, and running the CPU tests under QEMU."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from devtools import builds, environment
from devtools.process import BUILD, ROOT, DevError, announce, run

_COMPILER = "aarch64-linux-gnu-g++"
_EMULATOR = "qemu-aarch64"
_SYSTEM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
_GOOGLETEST_SOURCES = Path("/usr/src/googletest")
_DOWNLOADS = BUILD / "downloads"

# One core without the dot-product instructions and one with. Each has a build of its own, because Highway chooses
# them at run time only under GCC 13.2 or newer.
_CORES = ("cortex-a53", "neoverse-n1")


def run_tests(arguments: Sequence[str]) -> None:
    if not (shutil.which(_COMPILER) and shutil.which(_EMULATOR) and _GOOGLETEST_SOURCES.exists()):
        raise DevError("arm needs Debian's packages: `apt-get install g++-aarch64-linux-gnu qemu-user googletest`")
    for name in ("highway", "highway-aarch64", "wgpu-native-aarch64"):
        fetch: list[str | Path] = [environment.PYTHON, ROOT / "tools" / "fetch_dependency.py", name, _DOWNLOADS]
        run(f"fetching {name}", fetch, output="on_failure")

    for core in _CORES:
        announce(f"Building for {core}")
        tree = BUILD / core
        options = {
            "CMAKE_CXX_COMPILER": _COMPILER,
            "CMAKE_CXX_FLAGS": f"-mcpu={core}",
            "DOWNLOADS": str(_DOWNLOADS),
            "GOOGLETEST_SOURCES": str(_GOOGLETEST_SOURCES),
        }
        builds.build_tree(tree, ROOT / "cmake" / "aarch64", options)
        program = tree / "longfold" / "tests" / "cpp" / "longfold_tests"
        emulator: list[str | Path] = [_EMULATOR, "-cpu", core, "-L", _SYSTEM_LIBRARIES]
        run(f"the tests on {core}", [*emulator, program, "--gtest_filter=*/cpu*", "--gtest_brief=1", *arguments])

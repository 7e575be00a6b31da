"""The virtual environment: its packages, its software Vulkan driver, and the variables that commands run under."""

import json
import os
import shutil
import sys
import tomllib
from pathlib import Path
from typing import Any

from devtools import installer
from devtools.process import ROOT, Receipt, announce, exclusive, run

VENV = ROOT / ".venv"
BIN = VENV / "bin"
PYTHON = BIN / "python"
# `dev` starts us with .venv's own Python, or else with the one that is about to make it.
SITE_PACKAGES = VENV / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"

# conda-forge's Vulkan loader lists the drivers of its own prefix beside the system's, and obeys VK_DRIVER_FILES. So
# choosing this loader is all it takes: no variable is set, and no real GPU is hidden. It is offered from a folder of
# its own, because the prefix also holds a libstdc++ and a libgomp that must not replace the system's.
_VULKAN_LOADER = VENV / "vulkan-loader" / "libvulkan.so.1"
_LAVAPIPE = VENV / "lavapipe"
_PROGRAMS = ("cmake", "ninja")


def read_pyproject() -> dict[str, Any]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def stops_at_avx2() -> bool:
    """Whether the CPU has AVX2 but no AVX-512."""
    features = Path("/proc/cpuinfo").read_text().split()
    return "avx2" in features and "avx512f" not in features


def prepare_build_tools() -> None:
    """Brings .venv as far as building C++ needs. That takes seconds, so a build need not wait for PyTorch."""
    with exclusive("build-tools"):
        if not (PYTHON.exists() and (BIN / "pip").exists()):
            announce("Making .venv")
            # An environment whose interpreter is gone cannot be mended; one that only lacks pip can.
            options = [] if PYTHON.exists() else ["--clear"]
            run("making .venv (on Debian, install python3-venv)", [sys.executable, "-m", "venv", *options, VENV])
        pyproject = read_pyproject()
        programs = [name for name in pyproject["project"]["optional-dependencies"]["dev"] if name.startswith(_PROGRAMS)]
        _install("build-tools", "Installing the build tools", [*pyproject["build-system"]["requires"], *programs])


def prepare() -> None:
    """Brings .venv up to date with everything but Longfold itself."""
    prepare_build_tools()
    with exclusive("venv"):
        _install_packages()
        if sys.platform == "linux":
            _install_software_vulkan()
            _quicken_lavapipe()


def variables() -> dict[str, str]:
    """The caller's environment with .venv activated and the Vulkan loader in reach of native programs."""
    result = os.environ | {"VIRTUAL_ENV": str(VENV)}
    for name, folder in (("PATH", BIN), ("LD_LIBRARY_PATH", _VULKAN_LOADER.parent)):
        result[name] = os.pathsep.join(filter(None, [str(folder), result.get(name)]))
    return result


def test_variables() -> dict[str, str]:
    """Most of the tests' time goes to lavapipe's compiler, which narrow vectors and no optimisation nearly halve."""
    return {"GALLIVM_PERF": "nopt", "LP_NATIVE_VECTOR_WIDTH": "128", "OMP_WAIT_POLICY": "passive"} | variables()


def _install_packages() -> None:
    pyproject = read_pyproject()
    project = pyproject["project"]
    extras = project["optional-dependencies"]
    wanted = [*pyproject["build-system"]["requires"], *project["dependencies"], *extras["transformers"], *extras["dev"]]
    _install("packages", "Installing Python packages (PyTorch is a large download the first time)", wanted)


def _install(name: str, message: str, wanted: list[str]) -> None:
    receipt = Receipt(VENV / f"{name}.receipt", wanted)
    if not receipt.is_current():
        announce(message)
        installer.install("installing Python packages", PYTHON, wanted)
        receipt.write()


def _install_software_vulkan() -> None:
    fetcher = ROOT / "tools" / "fetch_dependency.py"
    # Once loaded, the library answers to its SONAME, which is how wgpu-native asks for it.
    path = repr(str(_VULKAN_LOADER))
    preload = f"import ctypes, os; os.path.exists({path}) and ctypes.CDLL({path})"
    receipt = Receipt(VENV / "vulkan.receipt", [preload, str(fetcher.stat().st_mtime_ns)])
    if receipt.is_current():
        return
    announce("Installing the software Vulkan driver")
    run("installing the software Vulkan driver", [PYTHON, fetcher, "lavapipe", VENV], output="on_failure")
    shutil.rmtree(_VULKAN_LOADER.parent, ignore_errors=True)
    _VULKAN_LOADER.parent.mkdir()
    _VULKAN_LOADER.symlink_to(_LAVAPIPE / "lib" / _VULKAN_LOADER.name)
    (SITE_PACKAGES / "longfold_vulkan.pth").write_text(preload + "\n")
    receipt.write()


def _quicken_lavapipe() -> None:
    """Has the loader list quick_lavapipe in the place of lavapipe itself."""
    files = sorted(Path(__file__).with_name("quick_lavapipe").iterdir())
    plain, quick = _LAVAPIPE / "lib" / "libvulkan_lvp.so", _LAVAPIPE / "lib" / "libquick_lavapipe.so"
    options = [f"-DSTOPS_AT_AVX2={stops_at_avx2():d}", "-std=c++20", "-O2", "-shared", "-fPIC", "-Wl,--build-id"]
    # Linked to lavapipe's LLVM, its calls name that release. Mesa's OpenGL may bring another into the process.
    options += ["-Wl,--no-as-needed,-rpath,$ORIGIN", str(max(plain.parent.glob("libLLVM.so.*")))]
    receipt = Receipt(_LAVAPIPE / "driver.receipt", [*options, *(str(file.stat().st_mtime_ns) for file in files)])
    if receipt.is_current():
        return
    inputs = [*(file for file in files if file.suffix == ".cc"), plain]
    run("building the software Vulkan driver", [os.environ.get("CXX", "c++"), *options, *inputs, "-o", quick])
    (manifest,) = (_LAVAPIPE / "share" / "vulkan" / "icd.d").glob("*.json")
    listing = json.loads(manifest.read_text())
    listing["ICD"]["library_path"] = str(quick)
    manifest.write_text(json.dumps(listing))
    receipt.write()

"""The JavaScript package and its page: building them with Emscripten and TypeScript, and testing them."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from devtools import builds, environment, linters
from devtools.process import BUILD, ROOT, announce, exclusive, run

_SOURCE = ROOT / "integrations" / "web"
_DOWNLOADS = BUILD / "downloads"
_TOOLS = _DOWNLOADS / "web-tools"
_MODULE_TREE = BUILD / "wasm"
_OUTPUT = BUILD / "web"


def _build_module() -> None:
    """Compiles the library to WebAssembly. It needs no PyTorch."""
    _fetch("emscripten", "web-tools", "highway", "nlohmann-json", "wgpu-native", "xxhash")
    os.environ["EM_BINARYEN_ROOT"] = str(_TOOLS)
    options = {
        "CMAKE_TOOLCHAIN_FILE": str(_emscripten() / "cmake/Modules/Platform/Emscripten.cmake"),
        "LONGFOLD_DOWNLOAD_DIR": str(_DOWNLOADS),
        "LONGFOLD_WERROR": "ON",
        "CMAKE_UNITY_BUILD": "ON",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
    }
    announce("Compiling the library to WebAssembly")
    builds.build_tree(_MODULE_TREE, _SOURCE, options, "module")


def build() -> None:
    """Leaves the tarball in build/web, and the page in build/web/page."""
    with exclusive("web"):
        _build_package()


def _build_package() -> None:
    _build_module()
    announce("Building the package and the page")
    shutil.rmtree(_OUTPUT, ignore_errors=True)
    package = _OUTPUT / "package"
    _tool("tsc", "--project", _SOURCE / "src", "--outDir", package)
    module = f"--alias:longfold-module={_MODULE_TREE / 'module.mjs'}"
    _bundle(_SOURCE / "src" / "index.ts", module, "--minify-whitespace", f"--outfile={package / 'index.js'}")
    manifest = json.loads((_SOURCE / "package.json").read_text())
    (manifest["version"],) = re.findall(r"project\(longfold VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    (package / "package.json").write_text(json.dumps(manifest, indent=2) + "\n")
    for file in (ROOT / "LICENSE", ROOT / "NOTICE", _SOURCE / "README.md"):
        shutil.copy(file, package)
    _tool("npm", "pack", "--silent", package, f"--pack-destination={_OUTPUT}")

    page = _OUTPUT / "page"
    scripts = [_SOURCE / "page" / name for name in ("main.ts", "worker.ts", "benchmark.ts")]
    _bundle(*scripts, f"--alias:longfold={package / 'index.js'}", "--splitting", f"--outdir={page}")
    for file in (_SOURCE / "page" / "index.html", _SOURCE / "page" / "style.css", ROOT / "NOTICE"):
        shutil.copy(file, page)


def run_tests(arguments: Sequence[str]) -> None:
    builds.build_package()
    with exclusive("web"):  # Another build would empty the folder under the tests.
        _build_package()
        sysroot = _emscripten() / "cache" / "sysroot"
        target = ["--target=wasm32-unknown-emscripten", f"--sysroot={sysroot}", f"-isystem{sysroot}/include/compat"]
        linters.check_integration(_SOURCE / "native", _MODULE_TREE, *target)
        announce("Checking the TypeScript")
        _tool("biome", "ci", "--error-on-warnings", _SOURCE)
        _tool("tsc", "--project", _SOURCE / "page")
        pytest: list[str | Path] = [environment.PYTHON, "-m", "pytest", "--durations=5", _SOURCE / "tests"]
        run("the tests of the JavaScript package", [*pytest, *arguments], env=_variables())


def reformat() -> None:
    _fetch("web-tools")
    _tool("biome", "check", "--write", "--linter-enabled=false", _SOURCE)


def _fetch(*names: str) -> None:
    environment.prepare_build_tools()
    for name in names:
        fetch: list[str | Path] = [environment.PYTHON, ROOT / "tools" / "fetch_dependency.py", name, _DOWNLOADS]
        run(f"fetching {name}", fetch, output="on_failure")


def _emscripten() -> Path:
    (folder,) = (_DOWNLOADS / "emscripten" / "lib").glob("emscripten-*")
    return folder


def _variables() -> dict[str, str]:
    variables = environment.variables()
    path = os.pathsep.join([str(_TOOLS / "bin"), variables["PATH"]])
    return variables | {"PATH": path, "CONDA_PREFIX": str(_TOOLS)}  # tsc finds itself by that.


def _tool(name: str, *arguments: str | Path) -> None:
    run(name, [_TOOLS / "bin" / name, *arguments], env=_variables(), output="on_failure")


def _bundle(*arguments: str | Path) -> None:
    _tool("esbuild", "--bundle", "--format=esm", "--target=es2022", "--tsconfig-raw={}", *arguments)

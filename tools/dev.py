"""The commands of `./dev`. Each brings what it needs up to date first."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from devtools import aarch64, builds, environment, linters, llama, packages, sanitizers, serving, web
from devtools.process import ROOT, DevError, run


def setup(arguments: list[str]) -> None:
    """Make .venv: PyTorch, Transformers, the tools, a software Vulkan driver and an editable Longfold."""
    _refuse(arguments)
    builds.build_package()


def demo(arguments: list[str]) -> None:
    """Read a long text with a real model through each cache format. Takes the demo's own arguments."""
    capture = ROOT / "tests" / "data" / "smollm2_qkv.npz"
    run_command([str(environment.PYTHON), "-m", "longfold.cli.demo", f"--capture={capture}", *arguments])


def build(arguments: list[str]) -> None:
    """Build, and run no test. Takes release (the default), sanitize, threads, web, llama or vllm."""
    trees: dict[str, Callable[[], object]] = {
        "release": builds.build_release,
        "sanitize": sanitizers.build_for_memory,
        "threads": sanitizers.build_for_threads,
        "web": web.build,
        "llama": llama.build,
        "vllm": serving.install_vllm,
    }
    _refuse([argument for argument in arguments if argument not in trees])
    for tree in arguments or ["release"]:
        trees[tree]()


def test(arguments: list[str]) -> None:
    """Run the C++ tests and the Python tests, side by side."""
    _refuse(arguments)
    builds.build_release()
    # Each process imports PyTorch anew, so there are only two. In the order of their names, the last files are short.
    sharing = ["--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"]
    pytest: list[str | Path] = [environment.PYTHON, "-m", "pytest", "--durations=10", *sharing, "tests/python"]
    with ThreadPoolExecutor(1) as pool:
        native = pool.submit(builds.run_ctest, builds.RELEASE_TREE)
        run("the Python tests", pytest, env=environment.test_variables())
        native.result()


def sanitize(arguments: list[str]) -> None:
    """Run the C++ tests under ASan and UBSan, with compiler warnings as errors. Takes ctest's arguments."""
    sanitizers.check_memory(arguments)


def threads(arguments: list[str]) -> None:
    """Run the tests of threads under ThreadSanitizer."""
    _refuse(arguments)
    sanitizers.check_threads()


def fuzz(arguments: list[str]) -> None:
    """Fuzz the loader of saved sequences for a minute. Needs Clang; takes libFuzzer's arguments."""
    sanitizers.fuzz(arguments)


def subgroups(arguments: list[str]) -> None:
    """Run some WebGPU attention cases again, with the software GPU's subgroups at 16 threads instead of 4."""
    _refuse(arguments)
    builds.build_release()
    builds.run_ctest(builds.RELEASE_TREE, wide_subgroups=True)


def cuda(arguments: list[str]) -> None:
    """Run the case list and the Python tests on an NVIDIA GPU. Fails if there is none."""
    _refuse(arguments)
    builds.build_release()
    variables = environment.variables()
    probe = "import longfold; longfold.Cache(1, 1, 8, device='cuda')"
    run("opening the GPU", [environment.PYTHON, "-c", probe], env=variables)
    run("the C++ tests", [builds.RELEASE_TREE / "tests/cpp/longfold_tests", "--gtest_filter=*/cuda*"], env=variables)
    names = (
        "bench.py::test_flashinfer_computes_the_same_attention",
        "cache_latent.py",
        "cli_ask.py",
        "cuda.py",
        "cuda_graphs.py",
        "cuda_long_splits.py",
        "cuda_memory.py",
        "cuda_wide.py",
        "delta_rule_options.py",
        "distributed.py::test_process_groups",
        "generate_graphs.py",
        "paged.py",
        "operators.py",
        "manual.py::test_python[cuda]",
        "transformers_architectures.py::TestLatent",
        "transformers_errors.py",
        "transformers_hooks.py",
        "transformers_identity.py",
        "transformers_packing.py",
    )
    tests = [f"tests/python/test_{name}" for name in names]
    run("the Python tests", [environment.PYTHON, "-m", "pytest", *tests], env=variables)


def javascript(arguments: list[str]) -> None:
    """Build the JavaScript package and its page, and test them in Node and in Chromium. Takes pytest's arguments."""
    web.run_tests(arguments)


def vllm(arguments: list[str]) -> None:
    """Run the vLLM plug-in's tests, with the real server, in an environment of their own. Takes pytest's arguments."""
    serving.run_tests(arguments)


def llama_cpp(arguments: list[str]) -> None:
    """Build a pinned llama.cpp and the ggml back end, and test them together. Takes pytest's arguments."""
    llama.run_tests(arguments)


def arm(arguments: list[str]) -> None:
    """Cross-compile for 64-bit Arm and run the CPU tests under QEMU. Takes GoogleTest's arguments."""
    aarch64.run_tests(arguments)


def package(arguments: list[str]) -> None:
    """Build a package and try it in a bare environment. Takes wheel (the default), dev-wheel, sdist or git."""
    kinds = {"wheel": packages.try_wheel, "dev-wheel": packages.try_dev_wheel}
    kinds |= {"sdist": packages.try_sdist, "git": packages.try_git}
    _refuse([argument for argument in arguments if argument not in kinds])
    for kind in arguments or ["wheel"]:
        kinds[kind]()


def lint(arguments: list[str]) -> None:
    """Check with clang-format, ruff, mypy and clang-tidy. Takes the files or folders to check; all by default."""
    builds.build_package()
    linters.check(linters.sources(arguments))


def format_sources(arguments: list[str]) -> None:
    """Format the C++ and the Python in place. Takes files or folders; by default all, and the TypeScript too."""
    environment.prepare()
    linters.reformat(linters.sources(arguments))
    if not arguments:
        web.reformat()


def run_command(arguments: list[str]) -> NoReturn:
    """Run a command inside .venv with the Vulkan driver visible, as in `./dev run pytest -k codec`."""
    if not arguments:
        raise DevError("run needs a command, as in `./dev run longfold devices`")
    builds.build_package()
    try:
        os.execvpe(arguments[0], arguments, environment.variables())
    except OSError as error:
        raise DevError(f"cannot run {arguments[0]}: {error.strerror}") from error


def show_help(arguments: list[str]) -> None:
    """Show this list."""
    print("Usage: ./dev COMMAND [ARGUMENTS]\n")
    for name, command in COMMANDS.items():
        print(f"  {name:<9} {command.__doc__}")


COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "setup": setup,
    "demo": demo,
    "build": build,
    "test": test,
    "sanitize": sanitize,
    "threads": threads,
    "fuzz": fuzz,
    "subgroups": subgroups,
    "cuda": cuda,
    "web": javascript,
    "vllm": vllm,
    "llama": llama_cpp,
    "arm": arm,
    "package": package,
    "lint": lint,
    "format": format_sources,
    "run": run_command,
    "help": show_help,
}


def _refuse(arguments: list[str]) -> None:
    if arguments:
        raise DevError(f"unexpected argument {arguments[0]!r}; see `./dev help`")


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Images often set it, and every process would compile PyTorch.
    name, *arguments = sys.argv[1:] or ["help"]
    try:
        command = show_help if name in ("-h", "--help") else COMMANDS.get(name)
        if command is None:
            raise DevError(f"unknown command {name!r}; choose from {', '.join(COMMANDS)}")
        command(arguments)
    except DevError as error:
        sys.exit(f"dev: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

"""The instrumented build trees, and what runs in each."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from devtools import builds, environment
from devtools.process import BUILD, ROOT, DevError, run

_OPTIONS = {
    "LONGFOLD_BUILD_TESTS": "ON",
    "LONGFOLD_INSTALL": "OFF",
    "CMAKE_BUILD_TYPE": "RelWithDebInfo",
    "CMAKE_UNITY_BUILD": "ON",
}
# Keeps assertions, and line tables alone: tracking variables through instrumented SIMD code is slow to compile.
_FLAGS = "-O1 -g1"
_ONE_INSTRUCTION_SET = "-DHWY_COMPILE_ONLY_STATIC"
_NO_AVX512 = "-DHWY_BROKEN_TARGETS='(HWY_AVX3|HWY_AVX3_DL)'"
_CLANGS = [f"clang++-{version}" for version in range(30, 15, -1)]
_VARIABLES = {
    # The tests of running out of memory expect a failed allocation, not an abort.
    "ASAN_OPTIONS": "allocator_may_return_null=1",
    "LSAN_OPTIONS": f"suppressions='{Path(__file__).with_name('leaks.supp')}':print_suppressions=0",
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    # Once the driver is unloaded, whatever its globals still hold looks leaked.
    "VK_LOADER_DISABLE_DYNAMIC_LIBRARY_UNLOADING": "1",
}


def _build(name: str, sanitizers: str, flags: str, target: str = "all", **options: str) -> Path:
    options |= {"LONGFOLD_SANITIZE": sanitizers, "CMAKE_CXX_FLAGS_RELWITHDEBINFO": flags}
    builds.build_tree(BUILD / name, ROOT, _OPTIONS | options, target)
    return BUILD / name


def build_for_memory() -> Path:
    """Without the kernels that this CPU could not run, which would take as long to compile as the others."""
    flags = f"{_FLAGS} {_NO_AVX512}" if environment.stops_at_avx2() else _FLAGS
    return _build("sanitize", "address,undefined", flags, LONGFOLD_WERROR="ON")


def build_for_threads() -> Path:
    return _build("threads", "thread", f"{_FLAGS} {_ONE_INSTRUCTION_SET}", "longfold_tests", LONGFOLD_WEBGPU="OFF")


def check_memory(ctest_arguments: Sequence[str]) -> None:
    environment.prepare()
    builds.run_ctest(build_for_memory(), ctest_arguments, variables=_VARIABLES)


def check_threads() -> None:
    """ThreadSanitizer cannot see the locks within OpenMP's runtime or a GPU's driver, so it gets neither."""
    tree = build_for_threads()
    command: list[str | Path] = [tree / "tests/cpp/longfold_tests", "--gtest_filter=*/cpu"]
    run("the tests of threads", command, env=environment.variables() | {"OMP_NUM_THREADS": "1"})


def fuzz(fuzzer_arguments: Sequence[str]) -> None:
    compiler = os.environ.get("CXX") or next(filter(shutil.which, _CLANGS), None)
    if compiler is None:
        raise DevError("fuzzing needs Clang 16 or newer, with libFuzzer and OpenMP; install it, or name it in CXX")
    builds.build_package()
    flags = f"{_FLAGS} {_ONE_INSTRUCTION_SET} -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION"
    tree = _build("fuzz", "fuzzer-no-link,address,undefined", flags, "load_fuzzer", CMAKE_CXX_COMPILER=compiler)
    corpus = tree / "corpus"
    corpus.mkdir(exist_ok=True)
    variables = environment.variables() | {"OMP_NUM_THREADS": "1"}
    run("writing the seeds", [environment.PYTHON, ROOT / "tests/fuzz/make_seeds.py", corpus], env=variables)
    options = ["-max_total_time=60", "-timeout=10", "-malloc_limit_mb=64", f"-artifact_prefix={tree}/"]
    run("the fuzzer", [tree / "tests/fuzz/load_fuzzer", *options, *fuzzer_arguments, corpus], env=variables)

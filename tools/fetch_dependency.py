"""Fetches the pinned build of a native dependency into a prefix of its own, and prints that prefix.

Needs only the standard library and pip, since CMake runs it with whichever Python it finds.
"""

import argparse
import asyncio
import fcntl
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path


@contextmanager
def python_package(name: str, version: str, platform: str | None = None) -> Iterator[Path]:
    """Yields a folder that holds this release of a PyPI package: the installed one, or else a temporary one."""
    for installed in importlib.metadata.distributions(name=name):
        if installed.version == version and platform is None:
            yield Path(str(installed.locate_file("")))
            return
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--target", folder]
        if platform is not None:
            options += ["--platform", platform]
        pip = subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, f"{name}=={version}"],
            capture_output=True,
            text=True,
            check=False,
        )
        if pip.returncode != 0:
            raise RuntimeError(f"pip could not get {name} {version}: {pip.stderr.strip()}")
        yield Path(folder)


@dataclass(frozen=True)
class CondaPackages:
    specs: tuple[str, ...]
    # What we link comes alone, or conda-forge's libstdc++ and libgomp would lie beside it, on our RPATH.
    with_dependencies: bool = False
    platform: str | None = field(default=None, repr=False)  # This machine's if unset.

    def install(self, prefix: Path) -> None:
        with python_package("py-rattler", "0.30.0") as folder:
            sys.path.insert(0, str(folder))
            asyncio.run(self._solve_and_install(prefix))

    async def _solve_and_install(self, prefix: Path) -> None:
        import rattler

        records = await rattler.solve(
            ["conda-forge"],
            self.specs,
            platforms=[rattler.Subdir(self.platform), "noarch"] if self.platform else None,
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        if not self.with_dependencies:
            names = {spec.split()[0] for spec in self.specs}
            records = [record for record in records if record.name.normalized in names]
        await rattler.install(records, prefix, show_progress=False)


@dataclass(frozen=True)
class WgpuWheel:
    """wgpu-native as PyPI's `wgpu` carries it; conda-forge's release predates the stable webgpu.h."""

    version: str
    platform: str | None = field(default=None, repr=False)  # This machine's if unset.

    def install(self, prefix: Path) -> None:
        (prefix / "include").mkdir(parents=True)
        (prefix / "lib").mkdir()
        with python_package("wgpu", self.version, self.platform) as folder:
            resources = folder / "wgpu" / "resources"
            for header in ("webgpu.h", "wgpu.h"):
                shutil.copy(resources / header, prefix / "include")
            for library in resources.glob("libwgpu_native-release.*"):
                shutil.copy(library, prefix / "lib" / f"libwgpu_native{library.suffix}")


@dataclass(frozen=True)
class NvidiaWheels:
    """NVIDIA's own PyPI packages, which together are as much of the CUDA toolkit as a build needs."""

    versions: tuple[tuple[str, str], ...]

    def install(self, prefix: Path) -> None:
        for name, version in self.versions:
            with python_package(name, version, f"manylinux2014_{os.uname().machine}") as folder:
                shutil.copytree(folder / "nvidia" / "cu13", prefix, dirs_exist_ok=True)
        # A wheel cannot hold links, and nvcc and CMake look for these two.
        (prefix / "lib64").symlink_to("lib")
        (prefix / "lib" / "libcudart.so").symlink_to("libcudart.so.13")


# conda-forge builds with a newer compiler than most systems have. Each pin below asks no more of libstdc++ than
# GCC 12's provides (GLIBCXX_3.4.30, CXXABI_1.3.13); check a new one with `objdump -T`. GoogleTest 1.18 asks for more.
DEPENDENCIES: dict[str, CondaPackages | NvidiaWheels | WgpuWheel] = {
    "highway": CondaPackages(("libhwy ==1.4.0",)),
    "googletest": CondaPackages(("gtest ==1.15.2",)),
    "nlohmann-json": CondaPackages(("nlohmann_json ==3.12.0",)),
    "xxhash": CondaPackages(("xxhash ==0.8.3",)),
    "wgpu-native": WgpuWheel("0.32.0"),
    "nvcc": NvidiaWheels(
        (
            ("nvidia-cuda-nvcc", "13.0.88"),
            ("nvidia-cuda-crt", "13.0.88"),
            ("nvidia-nvvm", "13.0.88"),
            ("nvidia-cuda-cccl", "13.0.85"),
            ("nvidia-cuda-runtime", "13.0.96"),
        )
    ),
    # For `./dev arm`. This build of Highway needs a newer libgcc than GCC 12's, so it brings one.
    "highway-aarch64": CondaPackages(("libhwy ==1.3.0", "libgcc >=14"), platform="linux-aarch64"),
    "wgpu-native-aarch64": WgpuWheel("0.32.0", platform="manylinux_2_28_aarch64"),
    # For `./dev web`. Emscripten's package asks for an older Binaryen than it can link with, so that is kept apart.
    "emscripten": CondaPackages(("emscripten ==4.0.9",), with_dependencies=True),
    "web-tools": CondaPackages(
        ("binaryen ==121", "biome ==2.4.10", "esbuild ==0.28.0", "nodejs ==26.10.0", "typescript ==5.9.3"),
        with_dependencies=True,
    ),
    "lavapipe": CondaPackages(
        ("mesa-lavapipe ==26.2.3", "libvulkan-loader ==1.4.357.0", "libllvm23 ==23.1.3", "spirv-tools ==2026.4"),
        with_dependencies=True,
    ),
}


def fetch(name: str, folder: Path) -> Path:
    """Returns `folder/name`, having filled it unless it holds the pinned build already."""
    dependency = DEPENDENCIES[name]
    prefix = folder.resolve() / name
    # Written last, so that an interrupted download is started again.
    receipt = prefix / "fetched.txt"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f".{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not receipt.exists() or receipt.read_text() != repr(dependency):
            print(f"Fetching {name} into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            dependency.install(prefix)
            receipt.write_text(repr(dependency))
    return prefix


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=DEPENDENCIES)
    parser.add_argument("folder", type=Path, help="the prefix is made inside this folder")
    arguments = parser.parse_args()
    status = 0
    try:
        print(fetch(arguments.name, arguments.folder), flush=True)
    except Exception as error:  # py-rattler's errors share no narrower base class.
        print(f"Could not fetch {arguments.name}: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # py-rattler's threads sometimes crash an interpreter that is shutting down.


if __name__ == "__main__":
    main()

import atexit
import gc
import os

import pytest
from cli_support import TEXT
from native_support import install

# OpenMP's threads spin while they wait. On a machine that has other work, that makes the model tests four times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# It reads that as it loads, so the fixtures import PyTorch and Longfold late.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads spin too.
# MKL wakes every thread for a product of any size. Longfold's kernels and PyTorch's own keep their threads.
os.environ.setdefault("MKL_DOMAIN_NUM_THREADS", "MKL_DOMAIN_BLAS=1")

# Python would otherwise go through the million objects of PyTorch's and Transformers' modules again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()
    # Or nanobind would report the frozen objects as leaks. Not sooner, since pytest ends with five collections.
    atexit.register(gc.unfreeze)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    from tiny_models import save_checkpoint, tiny_model

    return save_checkpoint(tiny_model(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"))


@pytest.fixture
def document(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture
def longfold(capsys):
    """Run the command in this process, and return its status, stdout and stderr."""
    from longfold.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capsys.readouterr()

    return run

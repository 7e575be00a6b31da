"""A cache that is sharded over processes on this machine's loopback. The checks are in distributed_ranks.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from cuda_support import NEEDS_CUDA

import longfold.distributed


def passes_under_torchrun(ranks, program, *arguments):
    """How many ranks say that they have passed."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, Path(__file__).with_name(program), *arguments]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stdout.count("passed")


@pytest.mark.parametrize("ranks", [2, 3])
def test_under_torchrun(ranks):
    assert passes_under_torchrun(ranks, "distributed_ranks.py") == ranks - 1  # One of them dies.


@pytest.mark.parametrize(
    ("ranks", "backend", "device"),
    [
        pytest.param(2, "cuda:gloo", "cpu", id="a group that cannot send from the CPU"),
        pytest.param(2, "default", "cpu", marks=NEEDS_CUDA),
        pytest.param(2, "default", "cuda", marks=NEEDS_CUDA),
        pytest.param(1, "nccl", "cuda", marks=NEEDS_CUDA),
    ],
)
def test_process_groups(ranks, backend, device):
    assert passes_under_torchrun(ranks, "distributed_groups.py", backend, device) == ranks


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        longfold.distributed.Cache(1, 2, 64)

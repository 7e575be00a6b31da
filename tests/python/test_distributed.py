"""A cache that is sharded over processes on this machine's loopback. The checks are in distributed_ranks.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from cuda_support import NEEDS_CUDA
from fork_server import run_forked

import longfold.distributed

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_rank(ranks):
    variables = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    printed = run_forked(Path(__file__).with_name("distributed_ranks.py"), ranks=ranks, variables=variables)
    assert printed.count("passed") == ranks - 1  # One of them dies.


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
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    program = Path(__file__).with_name("distributed_groups.py")
    command = [sys.executable, "-m", "torch.distributed.run", *options, program, backend, device]
    variables = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("passed") == ranks


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        longfold.distributed.Cache(1, 2, 64)

"""A cache that is sharded over processes on this machine's loopback. The checks are in distributed_ranks.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import longfold.distributed


@pytest.mark.parametrize("ranks", [2, 3])
def test_under_torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        Path(__file__).with_name("distributed_ranks.py"),
    ]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout.count("passed")) == (0, ranks - 1), process.stderr


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        longfold.distributed.Cache(1, 2, 64)

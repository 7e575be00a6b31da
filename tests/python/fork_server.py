"""Python programs in processes of their own, without the seconds that each would spend importing Transformers.

They are forked from a server that has done nothing but that import. It has not loaded Longfold.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch.multiprocessing

multiprocessing.set_forkserver_preload(["transformers.modeling_utils", "transformers.models.auto.modeling_auto"])

_M_MMAP_THRESHOLD = -3


def run_forked(program, *arguments, ranks=1, variables=None, mmap_threshold=None):
    """What the ranks have printed. If one of them fails, the others are ended and its traceback is raised."""
    with tempfile.NamedTemporaryFile("r") as output:
        command = [str(word) for word in (program, *arguments)]
        variables = {"WORLD_SIZE": str(ranks), **(variables or {})}
        shared = command, variables, mmap_threshold, Path(output.name)
        torch.multiprocessing.start_processes(_run, shared, ranks, start_method="forkserver")
        return output.read()


def _run(rank, command, variables, mmap_threshold, output):
    gc.freeze()  # A collection would copy every page of the server's.
    os.environ.update(variables, RANK=str(rank))
    if mmap_threshold:  # glibc has long since read its variables.
        assert ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
    sys.argv = command
    with output.open("a") as file, contextlib.redirect_stdout(file):
        runpy.run_path(command[0], run_name="__main__")

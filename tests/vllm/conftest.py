"""These tests need vLLM, which `./dev vllm` installs. They run on a GPU if there is one."""

import os
import sys
from pathlib import Path

import pytest
import torch

_HERE = Path(__file__).parent
sys.path.append(str(_HERE.parent / "python"))  # For `tiny_models`.

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # Or vLLM asks NVIDIA's server for some.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_WAIT_POLICY": "passive",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(_HERE), os.environ.get("PYTHONPATH")])),
}
if torch.cuda.is_available():
    os.environ.setdefault("VLLM_GPU_SYNC_CHECK", "error")  # A step that waits for the GPU then fails.
else:
    # The published wheel is for CUDA. Its model runner works on a CPU too, with Triton's interpreter.
    os.environ |= {
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny model, by its name in `engines.MODELS`."""
    from engines import make_model

    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            make_model(name).save_pretrained(root / name)
        return str(root / name)

    return folder

import os
import subprocess
import sys

import pytest
from driver import CHECKOUT, PROGRAMS

# OpenMP's threads spin while they wait, which is slow on a machine that has other work.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(scope="session")
def model():
    """SmolLM2-135M, through llama.cpp's own converter.

    It keeps its own bf16. Quantized weights would have ggml round the activations to 8 bits, which magnifies every
    small difference.
    """
    path = PROGRAMS.with_name("smollm2-135m.gguf")
    if not path.exists():
        from huggingface_hub import snapshot_download

        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.txt", "*.safetensors"])
        unfinished = path.with_suffix(".part")
        options = ["--outtype", "bf16", "--outfile", unfinished]
        subprocess.run([sys.executable, CHECKOUT / "convert_hf_to_gguf.py", folder, *options], check=True)
        unfinished.rename(path)
    return path

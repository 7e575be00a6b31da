"""What the tests of the JavaScript package share."""

import base64
import re
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).resolve().parents[1]
ROOT = SOURCE.parents[1]
BUILT = ROOT / "build" / "web"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.int8: "int8", torch.bool: "bool"}


def run(*command, cwd, stdin=None):
    result = subprocess.run(command, cwd=cwd, input=stdin, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def camel(name):
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def encode(value):
    """For `decode` in cases/support.js. The keys of a dictionary go into camel case."""
    if isinstance(value, torch.Tensor):
        data = base64.b64encode(value.contiguous().view(torch.uint8).numpy().tobytes()).decode()
        return {"base64": data, "dtype": _DTYPES[value.dtype], "shape": list(value.shape)}
    if isinstance(value, dict):
        return {camel(name): encode(each) for name, each in value.items()}
    return [encode(each) for each in value] if isinstance(value, list | tuple) else value


def cases_in(name):
    """Those that need nothing from Python."""
    text = (SOURCE / "tests" / "cases" / name).read_text()
    return re.findall(r"^export async function (\w+)\((?:device|\{ gpu \})?\)", text, re.MULTILINE)

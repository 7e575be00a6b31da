"""The package where something is missing: PyTorch, a GPU driver, a real GPU, or memory."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

import longfold as lf

PRELUDE = """
import json
import numpy as np
import longfold as lf

ones = np.ones((300, 2, 64), np.float32)

def mean_output(device):
    sequence = lf.Cache(1, 2, 64, device=device).sequence()
    sequence.append(0, ones, 3 * ones)
    return float(sequence.attend(0, ones[:1]).mean())
"""


def run_python(script, before="", **environment):
    """Runs `script` in a new process, and returns the JSON that it prints."""
    command = [sys.executable, "-c", before + PRELUDE + textwrap.dedent(script)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_the_cpu_works_without_pytorch():
    hide_pytorch = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"
    assert run_python("print(mean_output('cpu'))", before=hide_pytorch) == pytest.approx(3, rel=0.02)


def test_without_a_vulkan_driver_the_cpu_works_and_webgpu_says_what_is_missing(tmp_path):
    script = """
        try:
            mean_output("webgpu")
        except lf.DeviceError as error:
            print(json.dumps([[device.id for device in lf.devices()], mean_output("auto"), str(error)]))
    """
    nothing = str(tmp_path / "no_driver.json")
    devices, output, message = run_python(
        script, VK_DRIVER_FILES=nothing, VK_ICD_FILENAMES=nothing, CUDA_VISIBLE_DEVICES=""
    )
    assert devices == ["cpu"]
    assert output == pytest.approx(3, rel=0.02)
    assert "no GPU was found" in message
    assert "Vulkan driver" in message


def test_without_an_nvidia_gpu_cuda_says_what_is_missing():
    script = """
        try:
            mean_output("cuda")
        except lf.DeviceError as error:
            print(json.dumps(str(error)))
    """
    message = run_python(script, CUDA_VISIBLE_DEVICES="")
    assert "It needs a driver" in message or "this build has no CUDA back end" in message


def test_auto_never_picks_a_software_gpu_but_a_named_one_is_used():
    devices = lf.devices()
    assert devices[0].backend == "cpu"
    assert not lf.Cache(1, 1, 64, device="auto").device().is_software
    assert [lf.Cache(1, 1, 64, device=device).device() for device in devices] == devices


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
@pytest.mark.parametrize("call", ["sequence.append(0, huge, huge)", "sequence.step(0, huge, huge, huge)"])
def test_running_out_of_memory_leaves_the_cache_as_it_was(call):
    script = f"""
        import resource
        from pathlib import Path

        cache = lf.Cache(1, 2, 64, keys="int8", values="int8", device="cpu")
        sequence = cache.sequence()
        sequence.step(0, ones, ones, ones)
        before, nbytes = sequence.read(0), cache.nbytes
        huge = np.broadcast_to(2 * ones[0], (1_000_000, 2, 64))  # Over 256 MB as int8.

        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 100_000_000, resource.getrlimit(resource.RLIMIT_AS)[1]))
        try:
            {call}
        except MemoryError as error:
            is_unchanged = np.array_equal(sequence.read(0), before) and cache.nbytes == nbytes
            output = float(sequence.step(0, ones, ones, ones).mean())
            print(json.dumps([str(error), is_unchanged, output, sequence.length()]))
    """
    message, is_unchanged, output, length = run_python(script)
    assert "out of memory" in message
    assert is_unchanged
    assert (output, length) == (pytest.approx(1, rel=0.01), 600)


def test_a_forked_child_computes_on_the_cpu_and_is_refused_the_gpu():
    script = """
import os, signal
import numpy as np
import longfold as lf

x = np.random.default_rng(0).standard_normal((1, 4, 512, 64), np.float32)
expected = lf.attention(x, x, x)
lf.devices()
if os.fork() == 0:
    signal.alarm(60)
    print(np.array_equal(lf.attention(x, x, x), expected), flush=True)
    try:
        lf.attention(x, x, x, device="webgpu")
    except lf.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("True")
    assert "spawn" in output

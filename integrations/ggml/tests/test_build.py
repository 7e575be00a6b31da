"""The library's build for another CPU."""

import json
import platform
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from driver import CHECKOUT


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are levels of x86-64")
@pytest.mark.parametrize(("level", "instructions"), [("x86-64-v3", "AVX2"), ("x86-64-v4", "AVX3")])
def test_a_level_gets_its_widest_kernels(tmp_path, level, instructions):
    """Highway names the kernels' namespace after their instructions, so the preprocessor is enough."""
    options = [f"-DLLAMA_CPP={CHECKOUT}", f"-DLONGFOLD_MARCH={level}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    subprocess.run(["cmake", "-S", Path(__file__).parents[1], "-B", tmp_path, *options], check=True)
    units = json.loads((tmp_path / "compile_commands.json").read_text())
    (command,) = (shlex.split(unit["command"]) for unit in units if unit["file"].endswith("attend_dense.cc"))
    source = tmp_path / "preprocessed.cc"
    command[command.index("-o") + 1] = source
    subprocess.run([*command, "-E", "-P"], cwd=tmp_path, check=True)
    assert set(re.findall(r"namespace longfold::cpu::N_(\w+)", source.read_text())) == {instructions}

"""The installed library from outside projects in C and C++."""

import re

import numpy as np
import pytest
from native_support import ROOT, build, run

import longfold as lf


@pytest.fixture(scope="module")
def programs(prefix, tmp_path_factory):
    return build(ROOT / "tests" / "install", tmp_path_factory.mktemp("outside"), prefix)


def test_outside_projects_find_and_use_it(programs):
    assert run(programs / "from_cpp") == "3\n"
    run(programs / "from_c", "cpu", programs / "sequence")
    assert "longfold/libwgpu_native" in run("ldd", programs / "embedded_decode")
    assert str(ROOT) not in run("ldd", programs / "from_c")


def test_the_embedded_example_computes_its_toy_model(programs):
    sequence = lf.Cache(4, 2, 64, device="reference").sequence()
    channels = np.arange(12 * 64)
    for token in range(300):
        hidden = np.sin((token + 1) * (channels[:512] + 1))
        for layer in range(4):
            qkv = np.sin(hidden[7 * channels % 512] + channels % 3).astype(np.float32).reshape(1, 12, 64)
            hidden += sequence.step(layer, *np.split(qkv, [8, 10], axis=1)).ravel()
    printed = run(programs / "embedded_decode").splitlines()[1]
    np.testing.assert_allclose(np.array(printed.split(), float), hidden[:8], atol=2e-3)


def test_only_the_public_api_is_exported(prefix):
    (library,) = prefix.glob("lib*/liblongfold.so")
    exported = {line[19:].partition("(")[0] for line in run("nm", "-DC", "--defined-only", library).splitlines()}
    headers = "".join(path.read_text() for path in (prefix / "include" / "longfold").glob("*.h"))
    assert {name for name in exported if name.startswith("longfold_")} == set(re.findall(r"(longfold_\w+)\(", headers))
    words = set(re.findall(r"\w+", headers + " typeinfo name for abi cxx11")) - {"core"}
    assert {name for name in exported if not set(re.findall(r"\w+", name)) <= words} == set()

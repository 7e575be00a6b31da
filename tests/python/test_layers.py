"""Includes under src/ point one way."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each may include itself, those after it, and the public headers.
LAYERS = ["api", "cache", "ops", "formats", "common"]


def layer_of(path):
    """As in "cache" or "backends/cpu", for a path that starts below src/."""
    return "/".join(path.parts[:2]) if path.parts[0] == "backends" else path.parts[0]


def may_include(layer, other):
    if other in (layer, "longfold"):
        return True
    if other.startswith("backends/"):
        return layer == "api"
    return other in LAYERS[LAYERS.index("ops" if layer.startswith("backends/") else layer) :]


def includes(folder):
    """Each file in `folder` with each of the project's headers that it includes, however it spells them."""
    for path in sorted(folder.rglob("*")):
        if path.suffix not in (".h", ".cc", ".cu", ".cuh"):
            continue
        for quote, name in re.findall(r'^\s*#\s*include\s*(["<])([^">]+)', path.read_text(), re.MULTILINE):
            if quote == '"' or (ROOT / "src" / name).exists():
                yield path.relative_to(folder), Path(name)


def test_includes_point_one_way():
    found = list(includes(ROOT / "src"))
    assert {layer_of(path) for path, _ in found} >= {*LAYERS, "backends/cpu", "backends/cuda"}
    wrong = [
        f"{path}: {name}"
        for path, name in found
        if ".." in name.parts or not may_include(layer_of(path), layer_of(name))
    ]
    assert not wrong


def test_public_headers_include_only_each_other():
    assert {layer_of(name) for _, name in includes(ROOT / "include")} == {"longfold"}


@pytest.mark.parametrize(
    ("layer", "other"),
    [
        ("ops", "cache"),
        ("common", "formats"),
        ("cache", "api"),
        ("cache", "backends/cpu"),
        ("backends/cuda", "cache"),
        ("backends/cpu", "backends/reference"),
    ],
)
def test_the_rule_refuses(layer, other):
    assert not may_include(layer, other)

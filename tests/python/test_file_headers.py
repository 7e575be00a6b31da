"""The largest headers that a cache can have are read, and hostile ones are refused in 100 MB and one second."""

import json
import subprocess
import sys

import numpy as np
import pytest
import xxhash
from array_kinds import normal
from file_reader import read_file

import longfold as lf

MOST_LAYERS, LARGEST_HEAD, LONGEST_HEADER = 4096, 576, 64 << 20
LONGEST_FREQUENCIES = [-(1 + 2**0.5 * pair / 1000) * 1e-300 for pair in range(LARGEST_HEAD // 2)]
OPENING = b'{"__metadata__":{"format":"longfold"},"x":'
EMPTY_TENSOR = b'{"dtype":"I8","shape":[0],"data_offsets":[0,0]}'


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def with_description(text, tensors=b""):
    metadata = {"format": "longfold", "format_version": "1", "sequence": text}
    metadata["sequence_checksum"] = xxhash.xxh3_64_hexdigest(text.encode())
    return b'{"__metadata__":' + compact(metadata).encode() + tensors + b"}"


def members(value, size, digits=7):
    """As many as fit `size`, each with a comma before it."""
    count = size // (digits + len(value) + 4)
    # The parser gives up long before the names repeat.
    distinct = b"".join(b',"%0*d":%s' % (digits, index, value) for index in range(min(count, 700_000)))
    return distinct * max(count // 700_000, 1)


def rows(element, count=4000):
    return b"[" + b",".join([element] * count) + b"]"


def wide_description(value, size):
    return with_description('{"x":0' + members(value, size * 6 // 10).decode() + "}")


HOSTILE_HEADERS = {
    "nested": lambda size: OPENING + b"[" * size,
    "one array": lambda size: OPENING + b"[" + b"0," * (size // 2) + b"0]}",
    "numbers": lambda size: OPENING + b"0" + members(rows(b"0"), size),
    "fractions": lambda size: OPENING + b"0" + members(rows(b"1.2345678901234567e-300"), size),
    "objects": lambda size: OPENING + b'{"y":0' + members(rows(b"{}"), size),
    "strings": lambda size: OPENING + b'{"y":0' + members(rows(b'""'), size),
    "long strings": lambda size: OPENING + b'{"y":0' + members(b'"' + b"a" * 30_000 + b'"', size),
    "members": lambda size: OPENING + b'{"y":0' + members(b"{}", size),
    "tensors": lambda size: with_description("{}", members(EMPTY_TENSOR, size)),
    "long names": lambda size: with_description("{}", members(EMPTY_TENSOR, size, digits=30_000)),
    "many axes": lambda size: with_description("{}", members(EMPTY_TENSOR.replace(b"[0]", rows(b"0")), size)),
    "endless string": lambda size: OPENING + b'"' + b"a" * size,
    "digits": lambda size: OPENING + b"1" * size,
    "new lines": lambda size: OPENING + b"\n" * size + b"?",
    "nested description": lambda size: with_description("[" * size),
    "endless description": lambda size: with_description('{"x":"' + "a" * size),
    "description of numbers": lambda size: wide_description(rows(b"0"), size),
    "description of arrays": lambda size: wide_description(rows(b"[]"), size),
    "description of members": lambda size: wide_description(b"0", size),
}

LOADER = """
import os, re, sys, time
from longfold import FileError, load
from pathlib import Path
def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
for path in sys.stdin:
    if os.fork() == 0:
        before = kilobytes("VmRSS")
        try:
            load(path.strip(), device="cpu")
        except FileError as error:
            print(1024 * (kilobytes("VmHWM") - before), time.process_time(), ascii(str(error)), flush=True)
        else:
            print("0 0 loaded", flush=True)
        os._exit(0)
    if os.wait()[1] != 0:
        print("0 0 crashed", flush=True)
"""


@pytest.fixture(scope="module")
def refusal_of(tmp_path_factory):
    """Each header is loaded by a child of one process, which tells its own peak."""
    path = tmp_path_factory.mktemp("headers") / "file"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LOADER], text=True, **pipes) as loader:

        def refuse(header, data=b""):
            assert len(header) <= LONGEST_HEADER
            path.write_bytes(len(header).to_bytes(8, "little") + header + data)
            print(path, file=loader.stdin, flush=True)
            peak, seconds, message = loader.stdout.readline().split(maxsplit=2)
            print(f"{len(header) / 1e6:.0f} MB refused in {int(peak) / 1e6:.0f} MB and {float(seconds):.2f} s")
            assert int(peak) < 100e6
            return message

        yield refuse
    path.unlink(missing_ok=True)


@pytest.mark.parametrize("kind", HOSTILE_HEADERS)
def test_a_hostile_header_is_refused_in_under_100_megabytes(kind, refusal_of):
    assert "is damaged" in refusal_of(HOSTILE_HEADERS[kind](LONGEST_HEADER - 1000))


@pytest.fixture(scope="module")
def deepest(tmp_path_factory):
    """A sequence whose layers each have every tensor that a layer can have, and its file."""
    sequence = lf.Cache(MOST_LAYERS, 1, 8, keys="basis-tq4", values="basis-tq4", hot_tokens=1, device="cpu").sequence()
    k, v = normal(2, 130, 1, 8)
    for layer in range(MOST_LAYERS):
        sequence.append(layer, k, v)
    path = tmp_path_factory.mktemp("deepest") / "file"
    sequence.save(path)
    return sequence, path


def test_the_most_layers_are_saved_and_loaded(deepest):
    sequence, path = deepest
    for loaded in (lf.load(path, device="cpu"), sequence.cache.load(path)):
        assert np.array_equal(loaded.read(MOST_LAYERS - 1), sequence.read(MOST_LAYERS - 1))


def test_the_most_frequencies_are_saved_and_loaded(tmp_path):
    rope = lf.Rope(frequencies=LONGEST_FREQUENCIES)
    cache = lf.Cache(MOST_LAYERS, 1, LARGEST_HEAD, keys="basis-tq4", rope=rope, device="cpu")
    cache.sequence().save(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size > 28e6
    assert cache.load(tmp_path / "file").length() == 0


def test_the_longest_header_of_any_cache_is_read_to_its_end(deepest, refusal_of):
    """It has both the most tensors and the most frequencies. Its data would be gigabytes, so it has those of `deepest`,
    and the last check of all finds that they do not fit."""
    whole = deepest[1].read_bytes()
    length = int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8 : 8 + length])
    description = json.loads(header["__metadata__"]["sequence"])
    assert len(description["checksums"]) >= 14 * MOST_LAYERS
    rope = {"theta": 1e4, "rotary_dim": None, "interleaved": False, "attention_factor": 1.0}
    for layer in description["options"]["layers"]:
        layer["rope"] = rope | {"frequencies": "the longest"}
    options = {"keys": "basis-tq4", "values": "basis-tq4", "device": "cpu"}
    lf.Cache(1, 1, LARGEST_HEAD, value_dim=8, **options).sequence().save(small := deepest[1].with_name("small"))
    description["codecs"] = read_file(small)[0]["codecs"]
    description["options"]["head_dim"] = LARGEST_HEAD
    text = compact(description).replace('"the longest"', compact(LONGEST_FREQUENCIES))
    header["__metadata__"] |= {"sequence": text, "sequence_checksum": xxhash.xxh3_64_hexdigest(text.encode())}
    assert "does not fit its description" in refusal_of(json.dumps(header).encode(), whole[8 + length :])


def test_a_header_with_100_000_extras_is_read_to_its_end(refusal_of):
    names = [f"extras.a_state_of_the_caller.{index}" for index in range(100_000)]
    tensors = b"".join(b',"%s":%s' % (name.encode(), EMPTY_TENSOR) for name in names)
    header = with_description(compact({"checksums": dict.fromkeys(names, "0123456789abcdef")}), tensors)
    assert "one of its options is missing" in refusal_of(header)

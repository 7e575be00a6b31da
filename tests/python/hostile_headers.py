"""Headers that cost the loader as much as they can. As a script, it prints the memory and CPU time of each refusal."""

import json
import random
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import xxhash
from array_kinds import normal
from file_reader import read_file

import longfold as lf

VERSION_1 = Path(__file__).parents[1] / "data" / "version_1.safetensors"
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
    return b"[" + (element + b",") * (count - 1) + element + b"]"


def wide_description(value, size):
    return with_description('{"x":0' + members(value, size * 6 // 10).decode() + "}")


def shuffled(pieces: list[bytes], size: int) -> bytes:
    """In an order that no CPU predicts."""
    block = b"".join(random.Random(0).choices(pieces, k=100_000))
    return block * (size // len(block))


def spaced_description(escapes: list[bytes], size: int) -> bytes:
    """An open brace and white space, which the header spells in these ways."""
    spelled = b"{" + shuffled(escapes, size)
    checksum = xxhash.xxh3_64_hexdigest(json.loads(b'"' + spelled + b'"').encode()).encode()
    metadata = b'"format":"longfold","format_version":"1","sequence":"%s","sequence_checksum":"%s"'
    return b'{"__metadata__":{' + metadata % (spelled, checksum) + b"}}"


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
    "one shape": lambda size: with_description(
        "{}", members(EMPTY_TENSOR.replace(b"[0]", rows(b"0", size // 2 - 99)), size)
    ),
    "empty entries": lambda size: OPENING + b"0" + b',"":{}' * (size // 6),
    "escapes": lambda size: with_description('{"checksums":{"' + "\\/" * (size // 3)),
    "mixed escapes": lambda size: spaced_description([b" ", rb"\n", rb"\t", rb"\r"], size),
    "mixed codes": lambda size: spaced_description([b" ", b" ", rb"\n", rb"\u0020", rb"\u000a", rb"\u000D"], size),
    "mixed axes": lambda size: OPENING + b'{"shape":[' + shuffled([b"1,", b"1,", b"01,", b" 1,", b"1 ,"], size),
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


@contextmanager
def loader(path):
    """Yields a function from a file's parts to the peak memory, the CPU time and the message of its refusal."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LOADER], text=True, **pipes) as process:

        def refuse(header, data=b""):
            write_file(path, header, data)
            print(path, file=process.stdin, flush=True)
            peak, seconds, message = process.stdout.readline().split(maxsplit=2)
            return int(peak), float(seconds), message

        yield refuse
    path.unlink(missing_ok=True)


def write_file(path, header, data):
    assert len(header) <= LONGEST_HEADER
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, data])
    return path


def parts_of(path):
    """The header, its description, and the data."""
    whole = path.read_bytes()
    length = int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8 : 8 + length])
    return header, json.loads(header["__metadata__"]["sequence"]), whole[8 + length :]


def header_of(header, description_text, tensors=""):
    checksum = xxhash.xxh3_64_hexdigest(description_text.encode())
    header["__metadata__"] |= {"sequence": description_text, "sequence_checksum": checksum}
    return (compact(header)[:-1] + tensors + "}").encode()


def with_extras(header, description, data, names, shape="[1]"):
    """The header and data of a file with further extras of one byte, each its index modulo 128."""
    checksums = [xxhash.xxh3_64_hexdigest(bytes([byte])) for byte in range(128)]
    description["checksums"] |= {f"extras.{name}": checksums[index % 128] for index, name in enumerate(names)}
    entries = (
        f',"extras.{name}":{{"data_offsets":[{at},{at + 1}],"dtype":"I8","shape":{shape}}}'
        for at, name in enumerate(names, len(data))
    )
    return header_of(header, compact(description), "".join(entries)), data + bytes(i % 128 for i in range(len(names)))


# Each fills a header, as release 0.1.0 allowed: the names of the extras, and their shape.
LARGEST_EXTRAS = {
    "many": lambda: ([f"{index:x}" for index in range(580_000)], "[1]"),
    "a long name": lambda: (["n" * 33_000_000], "[1]"),
    "many axes": lambda: (["x"], rows(b"1", 33_000_000).decode()),
}


def with_a_damaged_extra(kind):
    """Only the last check of all finds the fault."""
    header, data = with_extras(*parts_of(VERSION_1), *LARGEST_EXTRAS[kind]())
    return header, data[:-1] + b"\xff"


def save_deepest(path):
    """Returns a sequence whose layers each have every tensor that a layer can have."""
    sequence = lf.Cache(MOST_LAYERS, 1, 8, keys="basis-tq4", values="basis-tq4", hot_tokens=1, device="cpu").sequence()
    k, v = normal(2, 130, 1, 8)
    for layer in range(MOST_LAYERS):
        sequence.append(layer, k, v)
    sequence.save(path)
    return sequence


def longest_of_any_cache(deepest):
    """It has the most tensors, the most frequencies, and extras in the room that is left. Its data would be gigabytes,
    so it has those of the file `deepest`, and the last check of the header finds that they do not fit."""
    header, description, data = parts_of(deepest)
    assert len(description["checksums"]) >= 14 * MOST_LAYERS
    rope = {"theta": 1e4, "rotary_dim": None, "interleaved": False, "attention_factor": 1.0}
    for layer in description["options"]["layers"]:
        layer["rope"] = rope | {"frequencies": LONGEST_FREQUENCIES}
    options = {"keys": "basis-tq4", "values": "basis-tq4", "device": "cpu"}
    lf.Cache(1, 1, LARGEST_HEAD, value_dim=8, **options).sequence().save(small := deepest.with_name("small"))
    description["codecs"] = read_file(small)[0]["codecs"]
    description["options"]["head_dim"] = LARGEST_HEAD
    return with_extras(header, description, data, [f"{index:x}" for index in range(230_000)])


def at_every_limit(scratch: Path) -> tuple[bytes, bytes]:
    """The most layers, each with its own RoPE, the most tensors, a full tree, and shuffled extras in the room left."""
    lf.Cache(1, 1, LARGEST_HEAD, keys="basis-tq4", values="basis-tq4", device="cpu").sequence().save(scratch)
    header, description, _ = parts_of(scratch)
    (layer,) = description["options"]["layers"]
    rope = {"rotary_dim": None, "interleaved": False, "attention_factor": 1.0, "frequencies": []}
    description["options"]["layers"] = [layer | {"rope": rope | {"theta": 1e4 + at}} for at in range(MOST_LAYERS)]
    extent = {"first_position": 0, "prefix": 64, "cold": 64, "cold_pages": 1, "hot": 1, "basis_rows": [1, 1]}
    description["layers"] = [extent] * MOST_LAYERS
    description["x"] = [["a" * 16] * 4000] * 38
    own, extras = [f"{at:016}" for at in range(16 * MOST_LAYERS)], [f"extras.{at:x}" for at in range(570_000)]
    description["checksums"] = dict.fromkeys(own + extras, "")
    entries = [f',"{name}":{EMPTY_TENSOR.decode()}' for name in own]
    entries += [f',"{x}":{{"dtype":"I8","shape":[1],"data_offsets":[{at},{at + 1}]}}' for at, x in enumerate(extras)]
    random.Random(0).shuffle(entries)
    return header_of(header, compact(description), "".join(entries)), bytes(len(extras))


def main():
    with tempfile.TemporaryDirectory() as folder, loader(Path(folder, "file")) as refuse:

        def report(name, *parts):
            peak, seconds, _ = min((refuse(*parts) for _ in range(2)), key=lambda result: result[1])
            print(f"{name:28}{len(parts[0]) / 1e6:3.0f} MB refused in {peak / 1e6:3.0f} MB and {seconds:.2f} s")

        for kind, make in HOSTILE_HEADERS.items():
            report(kind, make(LONGEST_HEADER - 1000))
        for kind in LARGEST_EXTRAS:
            report(f"extras: {kind}", *with_a_damaged_extra(kind))
        save_deepest(deepest := Path(folder, "deepest"))
        report("the longest of any cache", *longest_of_any_cache(deepest))
        report("every limit at once", *at_every_limit(Path(folder, "small")))


if __name__ == "__main__":
    main()

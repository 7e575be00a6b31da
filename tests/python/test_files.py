"""Saved sequences from Python: the format as it is specified, each version for good, and saves that go wrong."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import xxhash
from array_kinds import normal, relative_error
from file_reader import checksums_of, decode_side, read_file
from safetensors.numpy import save_file

import longfold as lf

# It was written once, by `every_format().save`. No later release may fail to read it, and it must never be rewritten.
VERSION_1 = Path(__file__).parents[1] / "data" / "version_1.safetensors"
FORMATS_OF_VERSION_1 = [
    *("f16", "bf16", "int8", "int4", "tq4", "tq3", "tq2", "tq4-qjl", "tq3-qjl", "tq2-qjl"),
    *("basis-int8", "basis-tq4", "basis-tq3", "basis-tq2", "basis-tq1"),
]
# The same holds for this one, from `with_gains("reference").save`.
VERSION_2 = VERSION_1.with_name("version_2.safetensors")
FORMATS_OF_VERSION_2 = ["int8", "int4", "tq3-qjl", "basis-tq4", "f16", "tq2"]
CHANNEL_SIZES = np.float32([{3: 64, 10: 1 / 16, 17: 12}.get(channel, 1) for channel in range(24)])
LENGTH = 170


def tokens_of(layer, dim):
    """From a formula, since NumPy's random streams may change."""
    index = np.arange(200 * dim, dtype=np.float64).reshape(200, 1, dim) + layer
    return np.sin(index * index / 7).astype(np.float32)


def every_format(formats=FORMATS_OF_VERSION_1):
    """A layer for each, with a prefix, a short cold page, a full one and a hot tier. The first has a window."""
    ropes = [lf.Rope(theta=500), lf.Rope(rotary_dim=8, interleaved=True), lf.Rope(frequencies=[1, 0.1, 0.01]), None]
    options = {"keys": formats, "values": formats[::-1], "window": [20] + [None] * (len(formats) - 1)}
    options |= {"rope": [ropes[layer % 4] for layer in range(len(formats))], "hot_tokens": 2, "seed": 7}
    sequence = lf.Cache(len(formats), 1, 24, value_dim=8, device="cpu", **options).sequence()
    for first, end in ((0, 131), (100, LENGTH)):
        sequence.truncate(first)
        for layer in range(len(formats)):
            k, v = tokens_of(layer, 24)[first:end], tokens_of(layer, 8)[first:end]
            sequence.step(layer, k, k, v, token_ids=np.arange(first, end) % 5)
    return sequence


def with_gains(device):
    """Each layer has a prefix, a short cold page, a full one and a hot tier."""
    formats = FORMATS_OF_VERSION_2
    options = {"keys": formats, "values": formats[::-1], "rope": lf.Rope(theta=1e6), "hot_tokens": 2, "seed": 7}
    sequence = lf.Cache(len(formats), 1, 24, value_dim=8, device=device, **options).sequence()
    for first, end in ((0, 131), (100, LENGTH)):
        sequence.truncate(first)
        for layer in range(len(formats)):
            sequence.append(layer, CHANNEL_SIZES * tokens_of(layer, 24)[first:end], tokens_of(layer, 8)[first:end])
    return sequence


def assert_read_as_specified(path, sequence):
    description, tensors = read_file(path)
    for layer in range(len(description["layers"])):
        for side, found in zip(("keys", "values"), sequence.read(layer), strict=True):
            np.testing.assert_allclose(found, decode_side(description, tensors, layer, side), atol=1e-6)


def test_a_reader_written_from_the_docs_finds_the_same_tokens(tmp_path):
    every_format(list(lf.FORMATS)).save(tmp_path / "file")
    assert_read_as_specified(tmp_path / "file", lf.load(tmp_path / "file", device="cpu"))


@pytest.mark.parametrize("device", ["cpu", "reference", "webgpu"])
def test_version_1_opens_whole(device):
    sequence = lf.load(VERSION_1, device=device)
    assert sequence.cache.device().backend in (device, "cpu")
    assert_read_as_specified(VERSION_1, sequence)
    for layer in range(len(FORMATS_OF_VERSION_1)):
        assert sequence.length(layer) == LENGTH
        keys, _ = sequence.read(layer)
        assert relative_error(keys, tokens_of(layer, 24)[LENGTH - len(keys) : LENGTH]) < 0.5


@pytest.mark.parametrize(("device", "bound"), [("reference", 1e-6), ("cpu", 2e-3)])
def test_version_1_gives_the_answers_that_it_gave(device, bound):
    sequence = lf.load(VERSION_1, device=device)
    for layer, answer in enumerate(np.load(VERSION_1.with_name("version_1_answers.npz"))["attention"]):
        assert relative_error(sequence.attend(layer, tokens_of(layer, 24)[LENGTH : LENGTH + 1]), answer) < bound


def test_version_1_loads_into_a_cache_made_with_its_options():
    assert every_format().cache.load(VERSION_1).length() == LENGTH


def test_version_1_loses_the_traces_of_its_cut_when_it_is_saved_again(tmp_path):
    lf.load(VERSION_1, device="cpu").save(tmp_path / "once")
    lf.load(tmp_path / "once", device="cpu").save(tmp_path / "twice")
    assert (tmp_path / "once").read_bytes() == (tmp_path / "twice").read_bytes()
    (_, old), (_, new) = read_file(VERSION_1), read_file(tmp_path / "once")
    short, full = (
        np.array_equal(*pair) for pair in zip(*(x["layers.3.cold.keys.means"] for x in (old, new)), strict=True)
    )
    assert (short, full) == (False, True)
    assert not np.array_equal(old["layers.11.basis.keys"], new["layers.11.basis.keys"])


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_version_1_takes_pages_with_gains_and_is_saved_as_version_2(tmp_path, device):
    sequence, layers = lf.load(VERSION_1, device=device), range(1, len(FORMATS_OF_VERSION_1))
    before = {layer: sequence.read(layer) for layer in layers}
    for layer in layers:
        sequence.append(layer, CHANNEL_SIZES * tokens_of(layer, 24), tokens_of(layer, 8))
        assert np.array_equal(sequence.read(layer)[0][:164], before[layer][0][:164])
    sequence.save(tmp_path / "file")
    loaded = lf.load(tmp_path / "file", device=device)
    assert_read_as_specified(tmp_path / "file", loaded)
    _, tensors = read_file(tmp_path / "file")
    for layer in layers[1:]:
        _, old_page, *_, new_page = tensors[f"layers.{layer}.cold.keys.gains"]
        assert new_page.any()
        found, live = loaded.read(layer)[0], sequence.read(layer)[0]
        assert relative_error(found[:164], live[:164]) < (0.8 if FORMATS_OF_VERSION_1[layer] == "basis-tq1" else 0.5)
        if FORMATS_OF_VERSION_1[layer].startswith("basis-"):  # New pages may name rows from before the file's cut.
            assert relative_error(found[164:], live[164:]) < 0.5
        else:
            assert not old_page.any()
            assert np.array_equal(found[100:], live[100:])


@pytest.mark.parametrize("device", ["cpu", "reference", "webgpu"])
def test_version_2_opens_whole(device, tmp_path):
    sequence = lf.load(VERSION_2, device=device)
    assert_read_as_specified(VERSION_2, sequence)
    for layer in range(len(FORMATS_OF_VERSION_2)):
        assert relative_error(sequence.read(layer)[0] / CHANNEL_SIZES, tokens_of(layer, 24)[:LENGTH]) < 0.4
    sequence.save(tmp_path / "file")
    assert checksums_of(read_file(tmp_path / "file")[1]) == read_file(VERSION_2)[0]["checksums"]


def test_a_reader_written_from_the_docs_applies_the_gains(tmp_path):
    with_gains("cpu").save(tmp_path / "file")
    assert read_file(tmp_path / "file")[1]["layers.1.cold.keys.gains"].any(axis=-1).all()
    assert_read_as_specified(tmp_path / "file", lf.load(tmp_path / "file", device="cpu"))


def rewritten(tmp_path, change, source=VERSION_1, version="1"):
    """A file after `change(description, tensors)`, with true checksums, as the safetensors package lays it out."""
    description, tensors = read_file(source)
    change(description, tensors)
    text = json.dumps(description | {"checksums": checksums_of(tensors)})
    metadata = {"format": "longfold", "format_version": version, "sequence": text}
    save_file(tensors, tmp_path / "file", metadata | {"sequence_checksum": xxhash.xxh3_64_hexdigest(text.encode())})
    return tmp_path / "file"


def test_a_file_that_another_tool_has_laid_out_anew_still_loads(tmp_path):
    assert_read_as_specified(VERSION_1, lf.load(rewritten(tmp_path, lambda *_: None), device="cpu"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, t: d["layers"][3].update(cold=2**29, cold_pages=2**23), "does not fit its description"),
        (lambda d, t: d["layers"][3].update(hot=-1), "hot is not a whole number"),
        (lambda d, t: d["layers"][3].update(first_position=64), "lacks tokens"),
        (lambda d, t: d["options"].update(kv_heads=2**30), "kv_heads must be from 1 to 1024"),
        (lambda d, t: d["options"]["layers"][0].update(keys="\x1b[2J"), r'unknown format "\\u001b\[2J"'),
        (lambda d, t: t.pop("layers.3.cold.keys.means"), "lacks the tensor"),
        (lambda d, t: t["layers.3.cold.page_tokens"].fill(100), "do not hold its cold tokens"),
        (lambda d, t: t["layers.11.cold.keys.basis_rows"].fill(200), "names a row that its basis lacks"),
        (lambda d, t: t["layers.3.hot.values"].fill(np.nan), "out of range"),
        (lambda d, t: t["layers.3.cold.keys"].fill(255), "out of range"),
    ],
)
def test_true_checksums_do_not_excuse_a_contradiction(tmp_path, change, message):
    with pytest.raises(lf.FileError, match=message) as refusal:
        lf.load(rewritten(tmp_path, change), device="cpu")
    assert refusal.value.cause == "damaged"


@pytest.mark.parametrize("device", ["cpu", "reference", "webgpu"])
def test_every_code_of_a_gain_means_what_the_docs_say(tmp_path, device):
    def change(_, tensors):
        for name in (name for name in tensors if name.endswith(".gains")):
            tensors[name].flat = np.arange(tensors[name].size) * 37 % 256

    path = rewritten(tmp_path, change, VERSION_2, "2")
    sequence = lf.load(path, device=device)
    for layer in (1, 5):
        keys, values = (decode_side(*read_file(path), layer, side)[:, 0] for side in ("keys", "values"))
        np.testing.assert_allclose(sequence.read(layer)[0][:, 0], keys, rtol=1e-6)
        query = tokens_of(layer, 24)[:1] / np.float32(keys.std())
        weights = np.exp(keys @ query[0, 0] / np.sqrt(24))
        assert relative_error(sequence.attend(layer, query)[0, 0], weights @ values / weights.sum()) < 2e-3


def test_a_gain_that_has_become_another_fails_its_checksum(tmp_path):
    gains, whole = read_file(VERSION_2)[1]["layers.1.cold.keys.gains"], VERSION_2.read_bytes()
    before = gains.tobytes()
    gains[0, 0, 0] ^= 1
    (tmp_path / "file").write_bytes(whole.replace(before, gains.tobytes()))
    with pytest.raises(lf.FileError, match=r"gains. fails its checksum"):
        lf.load(tmp_path / "file", device="cpu")


@pytest.mark.parametrize(("source", "version"), [(VERSION_1, "2"), (VERSION_2, "1")])
def test_a_file_cannot_pass_for_the_other_version(tmp_path, source, version):
    with pytest.raises(lf.FileError, match=r"is damaged.*gains"):
        lf.load(rewritten(tmp_path, lambda *_: None, source, version), device="cpu")


def test_another_codec_under_the_same_name_is_a_mismatch(tmp_path):
    with pytest.raises(lf.FileError, match="other grids or rotations") as refusal:
        lf.load(rewritten(tmp_path, lambda d, _: d["options"].update(seed=8)), device="cpu")
    assert pickle.loads(pickle.dumps(refusal.value)).cause == "mismatched"


def small_sequence(tokens):
    sequence = lf.Cache(1, 2, 64, device="cpu").sequence()
    sequence.append(0, *normal(2, tokens, 2, 64))
    return sequence


def test_paths(tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(FileNotFoundError, match="caf"):
        lf.load(odd)
    with pytest.raises(ValueError, match="zero byte"):
        small_sequence(1).save(f"{odd}\0")
    small_sequence(1).save(os.fsencode(odd))
    odd.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to(odd.name)
    small_sequence(2).save(link)
    assert link.is_symlink()
    assert (lf.load(odd, device="cpu").length(), odd.stat().st_mode & 0o777) == (2, 0o640)


@pytest.mark.parametrize(("reaction", "status"), [("SIG_DFL", -signal.SIGXFSZ), ("SIG_IGN", 1)], ids=["killed", "full"])
def test_a_save_that_stops_midway_leaves_the_old_file_whole(tmp_path, reaction, status):
    path = tmp_path / "file"
    small_sequence(10).save(path)
    before = path.read_bytes()
    program = f"""
import resource, signal, numpy, longfold
sequence = longfold.Cache(1, 2, 64, device="cpu").sequence()
sequence.append(0, *numpy.ones((2, 5000, 2, 64), "float32"))
signal.signal(signal.SIGXFSZ, signal.{reaction})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
sequence.save({str(path)!r})
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert path.read_bytes() == before
    if reaction == "SIG_IGN":
        assert "File too large" in result.stderr
        assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("replaces", [False, True], ids=["new", "replaced"])
def test_a_kill_at_the_instant_that_the_file_gets_a_name_leaves_no_copy(tmp_path, replaces):
    path = tmp_path / "file"
    if replaces:
        small_sequence(10).save(path)
    program = f"""
import fcntl, os, signal, numpy, longfold
sequence = longfold.Cache(1, 2, 64, device="cpu").sequence()
sequence.append(0, *numpy.ones((2, 500, 2, 64), "float32"))
folder = os.open({str(tmp_path)!r}, os.O_RDONLY)
fcntl.fcntl(folder, fcntl.F_SETSIG, signal.SIGKILL)
fcntl.fcntl(folder, fcntl.F_NOTIFY, fcntl.DN_CREATE)
sequence.save({str(path)!r})
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, check=False).returncode == -signal.SIGKILL
    )
    assert list(tmp_path.iterdir()) == [path]
    assert lf.load(path, device="cpu").length() == 500


def test_a_new_file_is_private(tmp_path):
    before = os.umask(0)
    try:
        small_sequence(1).save(tmp_path / "file")
    finally:
        os.umask(before)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a file for another user")
def test_a_replaced_file_keeps_its_owner_or_stays_as_it_was():
    with tempfile.TemporaryDirectory() as folder:  # Other users cannot enter `tmp_path`.
        path = Path(folder, "file")
        path.parent.chmod(0o777)
        small_sequence(1).save(path)
        os.chown(path, 1234, 5678)
        path.chmod(0o664)
        sequence = small_sequence(2)
        sequence.save(path)
        assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) == (1234, 5678, 0o664)

        sequence.truncate(1)
        os.seteuid(4321)
        try:
            with pytest.raises(PermissionError, match="belongs to another user"):
                sequence.save(path)
        finally:
            os.seteuid(0)
        assert (lf.load(path, device="cpu").length(), list(path.parent.iterdir())) == (2, [path])

"""The largest headers that a file can have are read, and hostile ones are refused in under 100 MB."""

import os
from collections.abc import Callable
from pathlib import Path

import hostile_headers as headers
import numpy as np
import pytest
from hostile_headers import HOSTILE_HEADERS, LARGEST_EXTRAS, LARGEST_HEAD, LONGEST_HEADER, MOST_LAYERS, VERSION_1

import longfold as lf
from longfold._arrays import from_native


@pytest.fixture(scope="module")
def refusal_of(tmp_path_factory):
    with headers.loader(tmp_path_factory.mktemp("headers") / "file") as refuse:

        def message_of(*parts):
            peak, _, message = refuse(*parts)
            assert peak < 100e6
            return message

        yield message_of


@pytest.fixture(scope="module")
def deepest(tmp_path_factory):
    path = tmp_path_factory.mktemp("deepest") / "file"
    return headers.save_deepest(path), path


@pytest.mark.parametrize("kind", HOSTILE_HEADERS)
def test_a_hostile_header_is_refused_in_under_100_megabytes(kind, refusal_of):
    assert "is damaged" in refusal_of(HOSTILE_HEADERS[kind](LONGEST_HEADER - 1000))


def test_a_header_at_every_limit_at_once(refusal_of: Callable[..., str], tmp_path: Path) -> None:
    assert "does not fit its description" in refusal_of(*headers.at_every_limit(tmp_path / "file"))


def test_escapes_are_decoded_wherever_a_piece_of_the_header_ends(tmp_path: Path) -> None:
    header, description, data = headers.parts_of(VERSION_1)
    spelled = headers.header_of(header, headers.compact(description | {"x": "/jk~" * 5000}) + " \t\r\n")
    spelled = spelled.replace(b"/jk~", rb"\/\u006a\u006B~")
    path = headers.write_file(tmp_path / "file", spelled, data)
    assert np.array_equal(*(lf.load(each, device="cpu").read(3)[0] for each in (path, VERSION_1)))
    for wrong in (rb"\u00g1", rb"\x0061"):
        with pytest.raises(lf.FileError, match="not valid JSON"):
            lf.load(headers.write_file(path, spelled.replace(rb"\u006a", wrong, 1), data), device="cpu")


def test_the_most_layers_are_saved_and_loaded(deepest):
    sequence, path = deepest
    for loaded in (lf.load(path, device="cpu"), sequence.cache.load(path)):
        assert np.array_equal(loaded.read(MOST_LAYERS - 1), sequence.read(MOST_LAYERS - 1))


def test_the_most_frequencies_are_saved_and_loaded(tmp_path):
    rope = lf.Rope(frequencies=headers.LONGEST_FREQUENCIES)
    cache = lf.Cache(MOST_LAYERS, 1, LARGEST_HEAD, keys="basis-tq4", rope=rope, device="cpu")
    cache.sequence().save(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size > 28e6
    assert cache.load(tmp_path / "file").length() == 0


def test_the_longest_header_of_any_cache_is_read_to_its_end(deepest, refusal_of):
    assert "does not fit its description" in refusal_of(*headers.longest_of_any_cache(deepest[1]))


@pytest.mark.parametrize("kind", LARGEST_EXTRAS)
def test_extras_that_fill_a_header_are_loaded_and_cost_little_if_damaged(kind, refusal_of, tmp_path):
    names, shape = LARGEST_EXTRAS[kind]()
    header, data = headers.with_extras(*headers.parts_of(VERSION_1), names, shape)
    assert len(header) > 0.95 * LONGEST_HEADER
    assert "fails its checksum" in refusal_of(header, data[:-1] + b"\xff")

    plain = lf.load(VERSION_1, device="cpu")
    path = headers.write_file(tmp_path / "file", header, data)
    np.testing.assert_equal(plain.cache.load(path).read(3), plain.read(3))
    if kind != "many axes":  # NumPy has at most 64.
        extras = plain.cache._native.load(os.fsencode(path))[1]
        found = [from_native(extras[name], np.empty(0)).item() for name in names[::997]]
        assert found == [index % 128 for index in range(0, len(names), 997)]

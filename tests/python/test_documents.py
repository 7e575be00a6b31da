"""Reading users' text files."""

import codecs
import gzip
import random

import pytest

from longfold.cli.documents import read_document
from longfold.cli.output import CommandError

TEXT = "Zoë paid 5 € for tea.\n\n\tЩи, 世界 🙂\n"


@pytest.fixture
def read(tmp_path):
    def read_bytes(data, encoding=None):
        path = tmp_path / "document.txt"
        path.write_bytes(data)
        return read_document(path, encoding)

    return read_bytes


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
    ],
)
def test_every_way_of_saving_reads_the_same(read, mark, encoding, newline):
    assert read(mark + TEXT.replace("\n", newline).encode(encoding)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    "text", ["一个人在一天之内看了一本书。" * 20, "今日は天気がいいですね。" * 3], ids=["chinese", "japanese"]
)
def test_text_without_a_mark_or_any_ascii(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_cp1252_is_read_with_a_remark(read, capsys):
    assert read("Zoë paid 5 €.".encode("cp1252")) == "Zoë paid 5 €."
    assert "as cp1252" in capsys.readouterr().err


def test_another_encoding_must_be_named(read):
    text = "Съешь же ещё этих мягких французских булок."
    data = text.encode("cp1251")
    with pytest.raises(CommandError, match="--encoding"):
        read(data)
    assert read(data, "cp1251") == text
    with pytest.raises(CommandError, match=r"not utf-8 text \(at byte 0\)"):
        read(data, "utf-8")
    with pytest.raises(CommandError, match="unknown text encoding 'klingon'"):
        read(data, "klingon")


@pytest.mark.parametrize(
    ("text", "encoding"), [("これは日本語の文章です。", "cp932"), ("오늘은날씨가좋아서공원에갑니다", "cp949")]
)
def test_a_code_page_of_two_bytes_is_not_taken_for_utf_16(read, text, encoding):
    with pytest.raises(CommandError, match="--encoding"):
        read((text * 9).encode(encoding))


def test_a_coloured_log_is_text(read):
    log = "\x1b[31merror\x1b[0m\x07\x0c\n"
    assert read(log.encode()) == log


@pytest.mark.parametrize("data", [b"", b" \r\n\t", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_is_refused(read, data):
    with pytest.raises(CommandError, match="is empty"):
        read(data)


@pytest.mark.parametrize(
    "data",
    [
        bytes(100),
        bytes(range(1, 128)),
        random.Random(0).randbytes(4096),
        gzip.compress(TEXT.encode(), mtime=0),
        b"\x01\x00\x02\x00\x03\x00" * 50,
        b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR",
        b"%PDF-1.4\n1 0 obj\n",
    ],
    ids=["zeros", "controls", "random", "gzip", "int16", "png", "pdf"],
)
def test_a_binary_file_is_refused(read, data):
    with pytest.raises(CommandError, match="is a binary file"):
        read(data)

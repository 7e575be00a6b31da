"""Reading users' documents."""

import codecs
import gzip
import io
import random
import zipfile

import docx
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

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


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_or_any_ascii_is_read_or_refused_with_the_remedy(read, encoding):
    chinese, japanese = "一个人在一天之内看了一本书。" * 20, "今日は天気がいいですね。" * 3
    assert read(chinese.encode(encoding)) == chinese
    with pytest.raises(CommandError, match="--encoding utf-16"):
        read(japanese.encode(encoding))
    assert read(japanese.encode(encoding), encoding) == japanese


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("The committee\u2019s report says “costs rose” by 5 € at the café.\n", "cp1252"),
        ("Größe und Maße für die Tür: 3 m. Schöne Grüße, Jürgen", "cp1252"),
        ("A informação não está disponível, São João.", "cp1252"),
        ("Plain English goes on for a while. " * 9000 + "It cost £5.", "cp1252"),
        ("これは日本語の文章です。", "cp932"),
        ("会議は①午前10時から、㈱髙橋で行います。\n" * 4, "cp932"),
        ("오늘은날씨가좋아서공원에갑니다" * 9, "cp949"),
        ("Съешь же ещё этих мягких французских булок.", "cp1251"),
    ],
    ids=lambda text: ascii(text[:8]),
)
def test_a_code_page_is_read_with_a_remark(read, capsys, text, encoding):
    assert read(text.encode(encoding)) == text
    assert "--encoding" in capsys.readouterr().err


def test_a_named_encoding_overrides(read):
    assert read("é".encode(), "cp1252") == "Ã©"
    with pytest.raises(CommandError, match=r"not utf-8 text \(at byte 0\)"):
        read("é".encode("cp1252"), "utf-8")
    with pytest.raises(CommandError, match="unknown text encoding 'klingon'"):
        read(b"tea", "klingon")


def picture():
    figure, file = Figure(figsize=(1, 1)), io.BytesIO()
    figure.savefig(file, format="png")
    return file


def pdf(*pages):
    """A page without a text is a picture."""
    file = io.BytesIO()
    with PdfPages(file) as document:
        for text in pages:
            figure = Figure()
            figure.text(0.1, 0.5, text) if text else figure.figimage([[0, 1], [1, 0]])
            document.savefig(figure)
    return file.getvalue()


def test_a_pdf_is_read_and_its_scanned_pages_are_named(read, capsys):
    assert read(pdf("Zoë paid 5 €.", None, "The end."), "cp1251").split() == ["Zoë", "paid", "5", "€.", "The", "end."]
    assert "no text on 1 of its 3 pages, first on page 2" in capsys.readouterr().err
    with pytest.raises(CommandError, match="probably a scan"):
        read(pdf(None, None))
    with pytest.raises(CommandError, match="cannot read the PDF"):
        read(pdf("Cut short.")[:200])


def test_a_word_file_is_read_with_its_tables_and_headers(read):
    def saved():
        document.save(file := io.BytesIO())
        return file.getvalue()

    document = docx.Document()
    document.add_picture(picture())
    with pytest.raises(CommandError, match="probably a scan"):
        read(saved())
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.add_paragraph("Zoë & Ada <3 tea")
    document.add_table(1, 2).cell(0, 1).text = "42"
    assert read(saved()).split() == ["Draft", "Zoë", "&", "Ada", "<3", "tea", "42"]
    with pytest.raises(CommandError, match="damaged DOCX"):
        read(saved()[:5000])


def test_another_archive_is_refused(read):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("notes.txt", TEXT)
    with pytest.raises(CommandError, match="is an archive"):
        read(file.getvalue())


def test_a_coloured_log_is_text(read):
    log = "\x1b[31merror\x1b[0m\x0c\n"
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
    ],
    ids=["zeros", "controls", "random", "gzip", "int16", "png"],
)
def test_a_binary_file_is_refused(read, data):
    with pytest.raises(CommandError, match="is a binary file"):
        read(data)

"""The one place that reads users' documents. Its libraries are slow to import, so each waits for its first use."""

import io
import re
import sys
from contextlib import closing
from pathlib import Path

from longfold.cli.output import CommandError, note

STANDARD_INPUT = Path("-")

# These show themselves by a byte order mark or by their structure. Any other is a guess.
_SURE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")

# A Word file may pass for a plain archive, depending on the order of its parts.
_WORD_TYPES = ("application/vnd.openxmlformats-officedocument.wordprocessingml.document", "application/zip")
_WORD_PICTURE = re.compile(r"----(media/\S+?|Image alt text---->.*?<)(----)?(?=\s|$|----)")  # As docx2python marks one.


def name_of(path: Path) -> str:
    return "the standard input" if path == STANDARD_INPUT else str(path)


def read_document(path: Path, encoding: str | None = None) -> str:
    """The text of a PDF, a Word file or a text file, with no byte order mark and with "\\n" between its lines."""
    import chardet

    name = name_of(path)
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from None

    found = chardet.detect(
        data.replace(b"\x1b[", b""),  # The colours of a log do not make it a binary file.
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data) + 1,
        prefer_superset=True,
    )
    if found["mime_type"] == "application/pdf":
        text = _read_pdf(name, data)
    elif found["mime_type"] in _WORD_TYPES:
        text = _read_word(name, data)
    elif chosen := encoding or found["encoding"]:
        text = _decode(name, data, chosen)
        if not (encoding or data.isascii() or chosen.lower() in _SURE_ENCODINGS):
            note(f"Reading {name} as {chosen}. If that is wrong, name its encoding with --encoding.")
    else:
        raise CommandError(
            f"{name} is a binary file ({found['mime_type']}), and not text, a PDF or a DOCX; "
            "if it is text after all, name its encoding, as in --encoding utf-8 or --encoding utf-16-le"
        )

    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise CommandError(f"{name} is empty")
    return text


def python_reference() -> str:
    """Python's language reference: real text, 100,000 tokens or so, that every installation has."""
    from pydoc_data.topics import topics

    first = ("compound", "specialnames", "types")  # The longest, so that a few thousand tokens are one document.
    return "\n".join(dict.fromkeys(topics[name] for name in (*first, *sorted(topics))))


def _decode(name: str, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise CommandError(f"unknown text encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        raise CommandError(
            f"{name} is not {encoding} text (at byte {error.start}); name its encoding with --encoding"
        ) from None


def _read_pdf(name: str, data: bytes) -> str:
    import pypdfium2

    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            # PDFium marks a hyphen that breaks a word at the end of a line.
            pages = [page.get_textpage().get_text_range().replace("\ufffe", "") for page in document]
    except pypdfium2.PdfiumError as error:
        raise CommandError(f"cannot read the PDF {name}: {error}") from None
    blank = [number for number, text in enumerate(pages, 1) if not text.strip()]
    if len(blank) == len(pages):
        raise CommandError(
            f"the PDF {name} has no text, so it is probably a scan; run OCR on it first, as with ocrmypdf"
        )
    if blank:
        note(f"{name} has no text on {len(blank)} of its {len(pages)} pages, first on page {blank[0]}. Scans need OCR.")
    return "\n\n".join(pages)


def _read_word(name: str, data: bytes) -> str:
    from docx2python import docx2python

    try:
        with docx2python(io.BytesIO(data), duplicate_merged_cells=False) as document:
            document.docx_reader.file_of_type("officeDocument")  # It raises for another archive.
            text, pictures = _WORD_PICTURE.subn("", document.text)
    except MemoryError:
        raise
    except Exception as error:  # The archive, the XML parser and docx2python share no narrower type.
        raise CommandError(f"{name} is an archive, or a damaged DOCX ({type(error).__name__})") from None
    if pictures and not text.strip():
        raise CommandError(f"{name} has only pictures, so it is probably a scan; run OCR on it first")
    return text

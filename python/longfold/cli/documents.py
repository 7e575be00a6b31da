"""The one place that reads users' text files."""

import codecs
import re
from pathlib import Path

from longfold.cli.output import CommandError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)

# Control characters that text has no use for. Logs and old files do hold bells, backspaces, form feeds and escapes.
_BINARY_CHARACTER = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_document(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, with no byte order mark and with "\\n" between its lines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None

    not_text = f"{path} is a binary file, or holds NUL or other control bytes; convert it to plain text first"
    not_text += ", or if it is UTF-16 with no byte order mark, give --encoding utf-16-le"
    if data.startswith(b"%PDF-"):  # Some hold nothing but ASCII.
        raise CommandError(not_text)
    encoding = encoding or _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise CommandError(f"unknown text encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        if _is_binary(data.decode(encoding, errors="replace")):
            raise CommandError(not_text) from None
        raise CommandError(
            f"{path} is not {encoding} text (at byte {error.start}); name its encoding, as in --encoding cp1252"
        ) from None
    if _is_binary(text):
        raise CommandError(not_text)

    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise CommandError(f"{path} is empty")
    return text


def python_reference() -> str:
    """Python's language reference: real text, 100,000 tokens or so, that every installation has."""
    from pydoc_data.topics import topics

    first = ("compound", "specialnames", "types")  # The longest, so that a few thousand tokens are one document.
    return "\n".join(dict.fromkeys(topics[name] for name in (*first, *sorted(topics))))


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark: the high byte of each ASCII character, spaces included, is zero, and low bytes rarely are.
    even_zeros, odd_zeros = data[0::2].count(0), data[1::2].count(0)
    if max(even_zeros, odd_zeros) > max(len(data) // 40, 10 * min(even_zeros, odd_zeros)):
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return "utf-8"


def _is_binary(text: str) -> bool:
    return "\0" in text or len(_BINARY_CHARACTER.findall(text)) > len(text) / 100

"""The one place that reads users' text files."""

import re
from pathlib import Path

import charset_normalizer

from longfold.cli.output import CommandError, note

# Other code pages cannot be told from each other reliably, so they must be named.
_CODE_PAGE = "cp1252"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", _CODE_PAGE]
# Their pairs of bytes can pass for UTF-16 that has no byte order mark.
_TWO_BYTE_PAGES = ["cp932", "euc_jp", "gb18030", "big5", "cp949"]

# Control characters that text has no use for. Logs and old files do hold bells, backspaces, form feeds and escapes.
_BINARY_CHARACTER = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_document(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, with no byte order mark and with "\\n" between its lines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None

    text = _decode(path, data, encoding)
    # Some PDFs hold nothing but ASCII.
    if text.startswith("%PDF-") or "\0" in text or len(_BINARY_CHARACTER.findall(text)) > len(text) / 100:
        raise _not_text(path)

    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise CommandError(f"{path} is empty")
    return text


def python_reference() -> str:
    """Python's language reference: real text, 100,000 tokens or so, that every installation has."""
    from pydoc_data.topics import topics

    first = ("compound", "specialnames", "types")  # The longest, so that a few thousand tokens are one document.
    return "\n".join(dict.fromkeys(topics[name] for name in (*first, *sorted(topics))))


def _decode(path: Path, data: bytes, encoding: str | None) -> str:
    if encoding is None:
        match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()
        if match is not None and match.encoding.startswith("utf_16"):
            match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS + _TWO_BYTE_PAGES).best()
        if match is None or match.encoding in _TWO_BYTE_PAGES:
            raise _not_text(path)
        if match.encoding == _CODE_PAGE:
            note(f"Reading {path} as {_CODE_PAGE}. If it is in another code page, name that with --encoding.")
        return str(match)
    try:
        return data.decode(encoding)
    except LookupError:
        raise CommandError(f"unknown text encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not {encoding} text (at byte {error.start})") from None


def _not_text(path: Path) -> CommandError:
    return CommandError(
        f"{path} is a binary file, holds NUL or other control bytes, or has an encoding that cannot be told; "
        "convert it to plain text, or name its encoding, as in --encoding cp1251"
    )

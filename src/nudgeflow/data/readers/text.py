"""Opens files whatever their compression, encoding and line ends, and names the formats that are not read."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from nudgeflow.config.data import Source
from nudgeflow.data.readers.folders import suffix
from nudgeflow.errors import InputError

# Blank space, comments, and the fences of text that was copied from a chat.
FILLER = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:```|//)[^\n]*(?=\n)|```\Z)*")
WINDOWS_FALLBACK = "nudgeflow.windows-1252"

SIGNATURES = {
    b"%PDF-": "PDF",
    b"SQLite format 3": "SQLite",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"Obj\x01": "Avro",
    b"\x89HDF": "HDF5",
    b"\x93NUMPY": "NumPy",
    b"\x80\x04\x95": "pickle",
    b"\x80\x05\x95": "pickle",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
    b"7z\xbc\xaf": "7z",
    b"{\\rtf": "RTF",
}
ZIPPED = {".zip": "ZIP", ".ods": "OpenDocument", ".docx": "Word", ".numbers": "Numbers", ".npz": "NumPy"}
TEXT = {".xml": "XML", ".html": "HTML", ".htm": "HTML", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".sql": "SQL"}


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def open_text(path: Path, source: Source) -> IO[str]:
    with open_bytes(path) as file:
        encoding = source.encoding or json.detect_encoding(file.read(4)).removesuffix("-sig")
    guessed = encoding == "utf-8" and not source.encoding
    text = io.TextIOWrapper(open_bytes(path), encoding, WINDOWS_FALLBACK if guessed else "strict")
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


def read_lines(path: Path, source: Source) -> Iterator[str]:
    limit = max_row_size(source)
    with open_text(path, source) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise row_too_large(path, f"line {number}", source)
            yield line


def skip_filler(text: str, start: int = 0) -> int:
    """Where the next row of JSON begins."""
    filler = FILLER.match(text, start)
    return filler.end() if filler else start


def max_row_size(source: Source) -> int:
    return source.max_row_mb * 2**20


def row_too_large(path: Path, position: str, source: Source) -> InputError:
    return InputError(
        f"{path}, {position}: the row is larger than {source.max_row_mb} MB. "
        "Remove it, or raise the source's `max_row_mb`."
    )


def _read_as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Western text has an accent here and there. A run of high bytes is another script, which we do not guess."""
    assert isinstance(error, UnicodeDecodeError)
    run = error.object[error.start : error.start + 4]
    letter = error.object[error.start : error.start + 1].decode("cp1252", errors="ignore")
    if not letter or (len(run) == 4 and min(run) > 0xA0):
        raise error
    return letter, error.start + 1


codecs.register_error(WINDOWS_FALLBACK, _read_as_windows_1252)


def refuse_other_bytes(path: Path, start: bytes) -> None:
    if name := next((name for signature, name in SIGNATURES.items() if start.startswith(signature)), None):
        raise _unsupported(path, name)


def refuse_other_archive(path: Path) -> None:
    """For a ZIP file that is no workbook."""
    if name := ZIPPED.get(suffix(path)):
        raise _unsupported(path, name)


def refuse_other_text(path: Path, start: str) -> None:
    """For text in which no header was found."""
    start = start.lstrip().lower()
    markup = "HTML" if start.startswith(("<!doctype html", "<html", "<table")) else "XML" if start[:1] == "<" else None
    if name := markup or TEXT.get(suffix(path)):
        raise _unsupported(path, name)


def _unsupported(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} is in {name} format, which is not supported. Save its rows as JSON Lines, JSON, Parquet, CSV or xlsx."
    )

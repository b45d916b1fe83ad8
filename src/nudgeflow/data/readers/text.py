"""Opens files whatever their compression, encoding and line ends, and names the formats that are not read."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import IO, cast

from nudgeflow.config.data import Source
from nudgeflow.data.readers.folders import suffix
from nudgeflow.errors import InputError

# Blank space, comments, and the fences of text that was copied from a chat.
FILLER = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:```|//)[^\n]*(?=\n)|```\Z)*")
BYTE_ORDER_MARKS = {  # UTF-32's begins like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

SIGNATURES = {
    b"%PDF-": "PDF",
    b"SQLite format 3": "SQLite",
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


class UndecodableError(InputError):
    """A text file is not in the encoding that it was read with."""

    def __init__(self, message: str, path: Path = Path()) -> None:
        super().__init__(message)
        self.path = path


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


@contextmanager
def open_text(path: Path, source: Source) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        start = file.readline(64)
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
    encoding = marked or source.encoding or "utf-8"
    if b"\0" in start and len("\0".encode(encoding)) == 1:
        raise InputError(
            f"{path} is not a text file, or is UTF-16 without a byte-order mark. Save it as JSON Lines, JSON, Parquet, "
            "CSV or xlsx, or give --encoding utf-16-le (the source's `encoding`)."
        )
    try:
        with io.TextIOWrapper(open_bytes(path), encoding) as text:
            yield text
    except UnicodeError:
        place, name = f"{path}, line {_undecodable_line(path, encoding)}", encoding.removesuffix("-sig").upper()
        if marked:
            cause = f"the text is not {name}, though the file's byte-order mark says so. Save all of it as UTF-8."
        else:
            cause = (
                f"the text is not {name}. Save it as UTF-8, or name its encoding with --encoding (the source's "
                "`encoding`), such as cp1252 for Excel in Western Europe and the Americas."
            )
        raise UndecodableError(f"{place}: {cause}", path) from None


def _undecodable_line(path: Path, encoding: str) -> int:
    """The first that changes with the treatment of bad bytes. The error itself has only a place in a buffer."""
    with (
        suppress(UnicodeError),
        io.TextIOWrapper(open_bytes(path), encoding, "replace") as replaced,
        io.TextIOWrapper(open_bytes(path), encoding, "ignore") as ignored,
    ):
        return next((number for number, (a, b) in enumerate(zip_longest(replaced, ignored), 1) if a != b), 1)
    return 1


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

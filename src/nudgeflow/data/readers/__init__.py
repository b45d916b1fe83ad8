"""Reads each of a dataset's files by what it holds rather than by its name."""

import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from nudgeflow.config.data import Source
from nudgeflow.data.readers import arrow_files
from nudgeflow.data.readers.empty_cells import with_empty_cells
from nudgeflow.data.readers.exports import flatten_exports
from nudgeflow.data.readers.folders import APPS_FILES, suffix
from nudgeflow.data.readers.headers import HeaderScore
from nudgeflow.data.readers.json_files import parse_json, read_json, read_json_lines
from nudgeflow.data.readers.tables import read_csv, read_xlsx
from nudgeflow.data.readers.text import (
    max_row_size,
    open_bytes,
    open_text,
    refuse_other_bytes,
    row_too_large,
    skip_filler,
)
from nudgeflow.data.records import RawRow, UnusableRowError, to_row
from nudgeflow.errors import InputError


def read_file(path: Path, source: Source, header_score: HeaderScore) -> Iterator[RawRow]:
    """A record has the file's columns, with None for an empty cell. A fault of the whole file raises InputError."""
    try:
        read = partial(_reader, path, source, header_score)
        yield from with_empty_cells(partial(flatten_exports, path, source, read))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Check that it is complete and readable.") from None


def _reader(path: Path, source: Source, header_score: HeaderScore) -> Iterator[RawRow]:
    if path.is_dir():
        return _read_apps_problem(path, source)
    with open_bytes(path) as file:
        start = file.read(16)
    refuse_other_bytes(path, start)
    magic = start[:4]
    if start.startswith((arrow_files.PARQUET, arrow_files.ARROW_FILE, arrow_files.ARROW_STREAM)):
        return arrow_files.read_arrow(path, source, magic)
    if magic == b"PK\x03\x04":
        return read_xlsx(path, source, header_score)
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is an old or password-protected Excel file. Save it as plain xlsx or CSV.")
    with open_text(path, source) as text:
        head = text.read(2**16)
    head = head[skip_filler(head) :]
    if suffix(path) in (".csv", ".tsv") or not (head.startswith(("[", "{")) or "json" in suffix(path)):
        return read_csv(path, source, header_score)
    return read_json_lines(path, source) if _is_json_lines(head, suffix(path)) else read_json(path, source)


def _is_json_lines(head: str, ending: str) -> bool:
    first, *others = [line.strip() for line in head.split("\n", 2)]
    if first.startswith("["):
        return first.endswith("]") and any(line.startswith(("[", "{")) for line in others)
    if first.startswith("{") and ending == ".json":
        return first.endswith("}")
    return first != "{"


def _read_apps_problem(folder: Path, source: Source) -> Iterator[RawRow]:
    record = dict.fromkeys(APPS_FILES, "")
    for column, name in APPS_FILES.items():
        if (folder / name).is_file():
            with open_text(folder / name, source) as text:
                record[column] = text.read(max_row_size(source) + 1)
            if len(record[column]) > max_row_size(source):
                raise row_too_large(folder, name, source)
    try:
        metadata = parse_json(record.pop("metadata") or "{}")
    except UnusableRowError as fault:
        yield RawRow(APPS_FILES["metadata"], record, fault)
    else:
        yield to_row(APPS_FILES["question"], (metadata if isinstance(metadata, dict) else {}) | record)

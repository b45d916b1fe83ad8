"""Reads each of a dataset's files by what it holds rather than by its name."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from nudgeflow.config.data import Source
from nudgeflow.data.readers.folders import APPS_FILES, suffix
from nudgeflow.data.readers.json_files import parse_json, read_json, read_json_lines
from nudgeflow.data.readers.tables import HeaderScore, read_csv, read_xlsx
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
    try:
        yield from _reader(path, source, header_score)
    except UnicodeError as error:
        raise InputError(
            f"{path}: cannot decode the text ({error}). Save it as UTF-8, or set the source's `encoding`."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Check that it is complete and readable.") from None


def _reader(path: Path, source: Source, header_score: HeaderScore) -> Iterator[RawRow]:
    if path.is_dir():
        return _read_apps_problem(path, source)
    with open_bytes(path) as file:
        start = file.read(16)
    refuse_other_bytes(path, start)
    magic = start[:4]
    if magic == b"PAR1":
        return _read_parquet(path, source)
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


def _read_parquet(path: Path, source: Source) -> Iterator[RawRow]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            for batch in table.iter_batches(batch_size=256):
                large = batch.nbytes > max_row_size(source)
                for index in range(len(batch)) if large else ():
                    if batch.slice(index, 1).nbytes > max_row_size(source):
                        raise row_too_large(path, f"row {number + index + 1}", source)
                for record in batch.to_pylist():
                    number += 1
                    yield to_row(f"row {number}", record)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Download or write it again.") from None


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

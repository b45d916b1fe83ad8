"""Parquet and Arrow, read by their own schema: class names for numbers, and structs without their padding."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from nudgeflow.config.data import Source
from nudgeflow.data.readers.json_files import parse_json
from nudgeflow.data.readers.text import max_row_size, open_bytes, row_too_large
from nudgeflow.data.records import RawRow, UnusableRowError, to_row
from nudgeflow.errors import InputError

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"  # how each begins
BATCH_ROWS = 256
UNLABELLED = -1


def read_arrow(path: Path, source: Source, magic: bytes) -> Iterator[RawRow]:
    import pyarrow

    number = 0
    try:
        with open_bytes(path) as file:
            schema, batches = _open(file, magic)
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
            for batch in batches:
                large = batch.nbytes > max_row_size(source)
                for index in range(len(batch)) if large else ():
                    if batch.slice(index, 1).nbytes > max_row_size(source):
                        raise row_too_large(path, f"row {number + index + 1}", source)
                for record in batch.to_pylist():
                    number += 1
                    yield _row(f"row {number}", record, features or {})
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        name = "Parquet" if magic == PARQUET else "Arrow"
        raise InputError(f"{path} is not a readable {name} file ({error}). Download or write it again.") from None


def _open(file: IO[bytes], magic: bytes) -> tuple[Any, Iterator[Any]]:
    """The schema, and the batches of rows."""
    import pyarrow.ipc
    import pyarrow.parquet

    if magic == PARQUET:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return table.schema_arrow, table.iter_batches(batch_size=BATCH_ROWS)
    if magic == ARROW_STREAM:
        stream = pyarrow.ipc.open_stream(file)
        return stream.schema, iter(stream)
    reader = pyarrow.ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _row(position: str, record: dict[str, Any], features: dict[str, Any]) -> RawRow:
    try:
        return to_row(position, {column: _decoded(cell, features.get(column)) for column, cell in record.items()})
    except UnusableRowError as fault:
        return RawRow(position, record, fault)


def _decoded(cell: Any, feature: Any) -> Any:
    """`feature` is the cell's type, as the `datasets` library records it."""
    if isinstance(feature, list):
        feature = {"feature": feature[0]}
    feature = feature if isinstance(feature, dict) else {}
    if isinstance(cell, list):
        return [_decoded(item, feature.get("feature")) for item in cell]
    if isinstance(cell, dict):  # a struct has every key that any row has
        if feature.get("_type") == "Sequence":  # of structs, which is stored as a struct of lists
            feature = {key: [inner] for key, inner in feature["feature"].items()}
        return {key: _decoded(item, feature.get(key)) for key, item in cell.items() if item is not None}
    if feature.get("_type") == "ClassLabel" and isinstance(cell, int):
        return _class_name(cell, feature.get("names") or [])
    if feature.get("_type") == "Json" and isinstance(cell, str):
        return parse_json(cell)
    return cell


def _class_name(number: int, names: list[str]) -> str | None:
    if number == UNLABELLED:
        return None
    if not 0 <= number < len(names):
        raise UnusableRowError("unknown class", f"the file names {len(names)} classes, and none is number {number}")
    return names[number]

"""Reads files into problems: one `Row` for each row of the input, usable or not, in order."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nudgeflow.config.data import Source
from nudgeflow.data.layouts import KNOWN_COLUMNS, Layout, detect, layout_named
from nudgeflow.data.layouts.cells import unpack
from nudgeflow.data.readers import read_file
from nudgeflow.data.readers.folders import find_files
from nudgeflow.data.records import RawRow, Record, UnusableRowError, column_name
from nudgeflow.problem import Problem
from nudgeflow.system.errors import InputError

DETECTION_ROWS = 100


@dataclass(slots=True)
class Row:
    """One row of a user's file: the problem that it gives, or the fault that makes it unusable."""

    place: str  # such as "train.jsonl, line 3"
    record: Record  # the cells as read, under lower-case column names
    layout: str | None
    problem: Problem | None  # None when the row is unusable
    fault: UnusableRowError | None

    @property
    def quoted(self) -> str:
        """The row as text, for a rejects file."""
        cells = self.record.get("source") if self.record.keys() == {"source"} else self.record
        return cells if isinstance(cells, str) else json.dumps(cells, ensure_ascii=False, default=str)


def read_rows(path: Path, source: Source | None = None) -> Iterator[Row]:
    """Every row of a file or folder. A fault of a whole file raises InputError."""
    source = source or Source()
    known = KNOWN_COLUMNS | {column_name(column).split(".")[0] for column in source.columns.values()}
    for file in find_files(path):
        raw_rows = read_file(file, source, lambda names: len(known.intersection(names)))
        head = list(islice(raw_rows, DETECTION_ROWS))
        layout = _layout_of(file, [row.record for row in head if not row.fault], source)
        name = os.fsencode(file.name if file == path else file.relative_to(path)).decode(errors="replace")
        for raw in chain(head, raw_rows):
            yield _apply_layout(f"{name}, {raw.position}", raw, layout, source)


def _layout_of(file: Path, records: list[Record], source: Source) -> Layout | None:
    """The layout of most rows, so that a row with a cell missing is reported and not taken for another kind."""
    for role, column in source.columns.items():
        if records and all(_mapped_cell(record, column) is None for record in records):
            raise InputError(
                f"{file} has no filled column {column!r} for the {role}. "
                f"Set the source's `columns` to some of: {', '.join(records[0])}."
            )
    if source.layout:
        return layout_named(source.layout)
    votes = Counter(layout.name for record in records if (layout := detect(_mapped(record, source))))
    if len(votes) > 1 and votes["chat"] < 0.8 * votes.total():  # a prompt alone is what is left without the gold
        del votes["chat"]
    return layout_named(votes.most_common(1)[0][0]) if votes else None


def _apply_layout(place: str, raw: RawRow, layout: Layout | None, source: Source) -> Row:
    if raw.fault:
        return Row(place, raw.record, None, None, raw.fault)
    record = _mapped(raw.record, source)
    if not source.layout and (layout is None or layout.name == "chat" or not layout.fits(record)):
        own = detect(record)
        if own and (layout is None or (own.name != "chat" and not (own.name == "math" and layout.name == "chat"))):
            layout = own
    if layout is None:
        return Row(place, raw.record, None, None, _unknown_layout(record))
    try:
        return Row(place, raw.record, layout.name, layout.parse(record), None)
    except UnusableRowError as fault:
        return Row(place, raw.record, layout.name, None, fault.with_traceback(None))


def _mapped(record: Record, source: Source) -> Record:
    if not source.columns:
        return record
    moved = {column_name(column) for column in source.columns.values()}
    others = {column: cell for column, cell in record.items() if column not in moved}
    return others | {role: _mapped_cell(record, column) for role, column in source.columns.items()}


def _mapped_cell(record: Record, column: str) -> Any:
    """The cell of a column, or of a dotted path into nested objects."""
    if column_name(column) in record:
        return record[column_name(column)]
    first, *keys = column.split(".")
    cell = record.get(column_name(first))
    for key in keys:
        try:
            cell = unpack(cell)
        except UnusableRowError:
            return None
        cell = cell.get(key) if isinstance(cell, dict) else None
    return cell


def _unknown_layout(record: Record) -> UnusableRowError:
    columns = ", ".join(repr(column[:40]) for column in islice(record, 20)) or "(none)"
    return UnusableRowError(
        "unknown layout",
        f"no layout has the columns {columns}; name them `question` and `answer`, "
        "or map them in `data.sources.NAME.columns`, such as {prompt: task, answer: result}",
    )

"""Reads files into problems, as their source says and no other way: one `Row` for each row, usable or not."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from nudgeflow.config.data import LayoutName, Reading, Source
from nudgeflow.config.model import PromptTemplate
from nudgeflow.data.headers import KNOWN_COLUMNS
from nudgeflow.data.layouts import Layout, Parse, first_fitting
from nudgeflow.data.layouts.cells import as_json
from nudgeflow.data.readers import read_file
from nudgeflow.data.readers.folders import additions
from nudgeflow.data.records import RawRow, Record, UnusableRowError, column_name
from nudgeflow.data.roles import JOINED_ROLES, Arrangement, check_shown, names_of, shown_columns
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem


@dataclass(slots=True)
class Row:
    """One row of a user's file: the problem that it gives, or the fault that makes it unusable."""

    place: str  # such as "train.jsonl, line 3"
    record: Record  # the cells as read, under lower-case column names
    layout: str | None
    problem: Problem | None  # None when the row is unusable
    fault: UnusableRowError | None
    file: Path = Path()
    addition: int = 0  # a higher one was added later

    @property
    def quoted(self) -> str:
        """The row as text, for a rejects file."""
        cells = self.record.get("source") if self.record.keys() == {"source"} else self.record
        return cells if isinstance(cells, str) else json.dumps(cells, ensure_ascii=False, default=str)


class DataFile(NamedTuple):
    path: Path
    name: str  # its path in the dataset
    addition: int

    def raw_rows(self, source: Source, template: PromptTemplate | None = None) -> Iterator[RawRow]:
        own = source.of_file(self.name)
        named = {name for columns in own.roles.values() for column in columns for name in names_of(column)}
        known = KNOWN_COLUMNS.union(named, shown_columns(template))
        return read_file(self.path, own, lambda names: len(known.intersection(names)))


def data_files(paths: Sequence[Path]) -> Iterator[DataFile]:
    """The oldest first. Each path is later than those before it."""
    ordered = ((path, files) for path in paths for files in additions(path))
    for addition, (path, files) in enumerate(ordered):
        for file in files:
            name = os.fsencode(file.name if file == path else file.relative_to(path).as_posix())
            yield DataFile(file, name.decode(errors="replace"), addition)


@dataclass
class Dataset:
    """Files and folders that are read as one, and so share their labels."""

    paths: list[Path]
    source: Source  # a complete one
    template: PromptTemplate | None = None
    is_maths: bool | None = None  # where the settings name a grader that tells
    _parsers: dict[LayoutName, Parse] = field(default_factory=dict)

    def rows(self, under: Path | None = None) -> Iterator[Row]:
        """All, or those of the files under one folder. A fault of a whole file raises InputError."""
        for file in (file for file in data_files(self.paths) if under is None or file.path.is_relative_to(under)):
            reader = _FileReader(self, file)
            for raw in reader.raw_rows():
                place, layout = f"{file.name}, {raw.position}", None
                try:
                    if raw.fault:
                        raise raw.fault
                    record, cells, layout = reader.arranged(raw.record)
                    problem, fault = _with_cells(self._parser(layout)(cells), record), None
                except UnusableRowError as error:
                    problem, fault = None, error.with_traceback(None)
                name = layout.name if layout else None
                yield Row(place, raw.record, name, problem, fault, file.path, file.addition)

    def records(self, layout: Layout) -> Iterator[Record]:
        """The rows that have the layout, with their cells under their roles."""
        for file in data_files(self.paths):
            reader = _FileReader(self, file)
            for raw in (raw for raw in reader.raw_rows() if not raw.fault):
                _, cells, own = reader.arranged(raw.record)
                if own is layout:
                    yield cells

    def _parser(self, layout: Layout) -> Parse:
        if layout.name not in self._parsers:
            self._parsers[layout.name] = layout.parser(self.source, self.records(layout))
        return self._parsers[layout.name]


class _FileReader:
    """Gives a file's rows the dataset's names for their columns, their roles and their layout."""

    def __init__(self, dataset: Dataset, file: DataFile) -> None:
        self._dataset, self._file = dataset, file
        self._own = dataset.source.of_file(file.name)
        self._renamed = _renamed_columns(self._own, dataset.source)
        roles = {
            role: [self._renamed.get(column_name(column), column) for column in named]
            for role, named in self._own.roles.items()
        }
        self._arrangement = Arrangement(roles, dataset.template)
        self._layouts = [_as_graded(name, dataset.is_maths) for name in self._own.layouts]

    def raw_rows(self) -> Iterator[RawRow]:
        """A column may be absent from any number of JSON rows, so only the file's end shows that it has none."""
        columns: dict[str, Any] = {}
        for raw in self._file.raw_rows(self._dataset.source, self._dataset.template):
            if not raw.fault:
                columns |= raw.record
            yield raw
        if columns:
            self._check(columns)

    def arranged(self, record: Record) -> tuple[Record, Record, Layout]:
        """The row under the dataset's names, and under its roles, and its layout."""
        if self._renamed:
            moved = {usual: record[own] for own, usual in self._renamed.items() if own in record}
            record = {column: cell for column, cell in record.items() if column not in self._renamed} | moved
        cells = self._arrangement.cells(record)
        return record, cells, first_fitting(self._layouts, cells)

    def _check(self, columns: Mapping[str, Any]) -> None:
        file, has = self._file.path, ", ".join(columns)
        for role, named in self._own.roles.items():
            needed = named if role in JOINED_ROLES or len(named) == 1 else []
            if role != "unused" and (missing := [each for each in needed if columns.keys().isdisjoint(names_of(each))]):
                raise InputError(
                    f"{file} has no column {missing[0]!r} for the {role}, only {has}. Add the file with "
                    "`nudgeflow data add`, or correct the source's `columns` in params.yaml."
                )
        check_shown(self._dataset.template, file, [*columns, *self._renamed.values()])


def _renamed_columns(own: Reading, usual: Reading) -> dict[str, str]:
    """What the dataset calls each column that this file has under another name."""
    pairs = ((named, usual.roles.get(role, [])) for role, named in own.roles.items() if role != "unused")
    return {
        column_name(name): column_name(usual_name)
        for named, usual_names in pairs
        if len(named) == len(usual_names)
        for name, usual_name in zip(named, usual_names, strict=True)
        if name != usual_name and "." not in name + usual_name
    }


def _as_graded(layout: LayoutName, is_maths: bool | None) -> LayoutName:
    if is_maths is None or layout not in ("problem-answer", "general"):
        return layout
    return "problem-answer" if is_maths else "general"


def _with_cells(problem: Problem, record: Record) -> Problem:
    if problem.kind == "code":  # its tests may run to megabytes
        return problem
    return replace(problem, cells={name: as_json(cell) for name, cell in record.items() if name not in problem.columns})

"""Reads files into problems: one `Row` for each row of the input, usable or not, in order."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from nudgeflow.config.data import Source
from nudgeflow.config.model import PromptTemplate, cell_text
from nudgeflow.data.layouts import KNOWN_COLUMNS, Layout, detect, layout_named
from nudgeflow.data.layouts.cells import PROMPT_COLUMNS, TEXT_COLUMNS, as_json, first_cell, unpack, without
from nudgeflow.data.layouts.general import gold_column
from nudgeflow.data.layouts.problems import TEMPLATED
from nudgeflow.data.readers import read_file
from nudgeflow.data.readers.folders import additions
from nudgeflow.data.records import RawRow, Record, UnusableRowError, column_name
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem

OWN_PROMPT = "prompt"  # the placeholder for whichever column holds it
HEADINGS = ("subject", "title")

DETECTION_ROWS = 100


def with_prompt(record: Record, as_read: Record, template: PromptTemplate | None) -> Record:
    """`record` has its columns under their roles, and `as_read` under the file's names."""
    if template is None or _names(template) == [OWN_PROMPT]:
        return _with_own_prompt(record, headed=True)
    cells = as_read | record | {OWN_PROMPT: first_cell(_with_own_prompt(record, headed=False), PROMPT_COLUMNS)}
    filling = {column: as_json(cells.get(column_name(column))) for column in template.columns}
    prompt = template.fill(filling) if any(map(cell_text, filling.values())) else None
    others = record if prompt else without(record, *PROMPT_COLUMNS)
    return others | {"prompt": prompt, TEMPLATED: _names(template)}


def check_template(template: PromptTemplate, file: Path, records: list[Record], source: Source) -> None:
    """Against a file's first rows."""
    names, columns = _names(template), list(dict.fromkeys(column for record in records for column in record))
    if missing := [name for name in names if name not in columns and name != OWN_PROMPT]:
        raise InputError(
            f"model.prompt_template has {{{missing[0]}}}, but {file} has no such column. Use {{prompt}} or some of: "
            f"{', '.join(columns)}. For the braces themselves, write {{{{{missing[0]}}}}}."
        )
    # A column such as `topic` is no gold if the template asks for it, unless the row has no other.
    first = records[0] | {"prompt": ""}
    found = gold_column(first | {TEMPLATED: names}) or gold_column(first)
    if (gold := column_name(source.columns.get("answer", "")) or found) in names:
        raise InputError(f"model.prompt_template has {{{gold}}}, which would show the model its answer. Remove it.")
    if names != [OWN_PROMPT] and any(_is_conversation(first_cell(record, PROMPT_COLUMNS)) for record in records):
        raise InputError(f"{file} holds conversations, so model.prompt_template can have no column but {{prompt}}.")


def _names(template: PromptTemplate) -> list[str]:
    return [column_name(column) for column in template.columns]


def _is_conversation(cell: object) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.startswith(('[{"role"', "[{'role'")))


def _with_own_prompt(record: Record, headed: bool) -> Record:
    if not record.keys().isdisjoint(PROMPT_COLUMNS):
        return record
    if (column := next((name for name in TEXT_COLUMNS if name in record), None)) is None:
        return record
    if column == "conversation":
        return without(record, column) | {"messages": record[column]}
    heading = first_cell(record, HEADINGS) if headed and isinstance(record[column], str) else None
    text = "\n\n".join(filter(None, map(cell_text, (heading, record[column])))) if heading else record[column]
    return without(record, column) | {"text": text}


@dataclass(slots=True)
class Row:
    """One row of a user's file: the problem that it gives, or the fault that makes it unusable."""

    place: str  # such as "train.jsonl, line 3"
    record: Record  # the cells as read, under lower-case column names
    layout: str | None
    problem: Problem | None  # None when the row is unusable
    fault: UnusableRowError | None
    warning: str | None = None  # what was odd about its line
    file: Path = Path()
    addition: int = 0  # a higher one was added later

    @property
    def quoted(self) -> str:
        """The row as text, for a rejects file."""
        cells = self.record.get("source") if self.record.keys() == {"source"} else self.record
        return cells if isinstance(cells, str) else json.dumps(cells, ensure_ascii=False, default=str)


class _OpenFile(NamedTuple):
    path: Path
    name: str
    addition: int
    layout: Layout | None
    rows: Iterator[RawRow]


def read_rows(path: Path, source: Source | None = None, template: PromptTemplate | None = None) -> Iterator[Row]:
    """Every row of a file or folder. A fault of a whole file raises InputError."""
    yield from Dataset([path], source or Source(), template).rows()


@dataclass
class Dataset:
    """Files and folders that are read as one, and so share their labels. Each path is later than those before it."""

    paths: list[Path]
    source: Source
    template: PromptTemplate | None = None
    is_maths: bool | None = None  # by default, the golds tell
    _parsers: dict[str, Callable[[Record], Problem]] = field(default_factory=dict)

    def rows(self) -> Iterator[Row]:
        for file in self._files():
            for raw in file.rows:
                row = self._row(f"{file.name}, {raw.position}", raw, file.layout)
                row.warning, row.file, row.addition = raw.warning, file.path, file.addition
                yield row

    def _files(self) -> Iterator[_OpenFile]:
        named = [*self.source.columns.values(), *(self.template.columns if self.template else ())]
        known = KNOWN_COLUMNS | {column_name(column).split(".")[0] for column in named}
        ordered = ((path, files) for path in self.paths for files in additions(path))
        for addition, (path, files) in enumerate(ordered):
            for file in files:
                raw_rows = read_file(file, self.source, lambda names: len(known.intersection(names)))
                head = list(islice(raw_rows, DETECTION_ROWS))
                name = os.fsencode(file.name if file == path else file.relative_to(path)).decode(errors="replace")
                layout = self._layout_of(file, [row.record for row in head if not row.fault])
                yield _OpenFile(file, name, addition, layout, chain(head, raw_rows))

    def _layout_of(self, file: Path, records: list[Record]) -> Layout | None:
        """The layout of most rows, so that a row with a cell missing is reported and not taken for another kind."""
        for role, column in self.source.columns.items():
            if records and all(_mapped_cell(record, column) is None for record in records):
                raise InputError(
                    f"{file} has no filled column {column!r} for the {role}. "
                    f"Set the source's `columns` to some of: {', '.join(records[0])}."
                )
        if self.template and records:
            check_template(self.template, file, records, self.source)
        if self.source.layout:
            return layout_named(self.source.layout)
        votes = Counter(layout.name for record in records if (layout := detect(self._arranged(record))))
        if len(votes) > 1 and votes["chat"] < 0.8 * votes.total():  # a prompt alone is what is left without the gold
            del votes["chat"]
        if not votes:
            return None
        [(name, _)] = votes.most_common(1)
        has_answers = all(map(layout_named("problem-answer").fits, map(self._arranged, records)))
        if self.is_maths is not None and name in ("problem-answer", "general") and has_answers:
            name = "problem-answer" if self.is_maths else "general"
        return layout_named(name)

    def _row(self, place: str, raw: RawRow, layout: Layout | None) -> Row:
        if raw.fault:
            return Row(place, raw.record, None, None, raw.fault)
        record = self._arranged(raw.record)
        if (layout := self._own_layout(record, layout)) is None:
            return Row(place, raw.record, None, None, _unknown_layout(raw.record))
        if layout.name not in self._parsers:
            self._parsers[layout.name] = layout.parser_for(self._records(layout)) if layout.parser_for else layout.parse
        try:
            problem = _with_cells(self._parsers[layout.name](record), raw.record)
            return Row(place, raw.record, layout.name, problem, None)
        except UnusableRowError as fault:
            return Row(place, raw.record, layout.name, None, fault.with_traceback(None))

    def _own_layout(self, record: Record, usual: Layout | None) -> Layout | None:
        """A row keeps its file's layout, unless it plainly has another."""
        if self.source.layout or not (usual is None or usual.name == "chat" or not usual.fits(record)):
            return usual
        own = detect(record)
        if own and (usual is None or (own.name != "chat" and not (own.name == "math" and usual.name == "chat"))):
            return own
        return usual

    def _records(self, layout: Layout) -> Iterator[Record]:
        """All that have the layout, read anew."""
        for file in self._files():
            records = (self._arranged(raw.record) for raw in file.rows if not raw.fault)
            yield from (record for record in records if self._own_layout(record, file.layout) is layout)

    def _arranged(self, record: Record) -> Record:
        return with_prompt(_mapped(record, self.source), record, self.template)


def read_record(record: Record, source: Source, template: PromptTemplate | None) -> Problem:
    """One row on its own, for its prompt. Raises `UnusableRowError`."""
    arranged = with_prompt(_mapped(record, source), record, template)
    if (layout := layout_named(source.layout) if source.layout else detect(arranged)) is None:
        raise _unknown_layout(record)
    return _with_cells(layout.parse(arranged), record)


def _with_cells(problem: Problem, record: Record) -> Problem:
    if problem.kind == "code":  # its tests may run to megabytes
        return problem
    return replace(problem, cells={name: as_json(cell) for name, cell in record.items() if name not in problem.columns})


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

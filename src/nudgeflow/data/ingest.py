"""Reads each dataset once, stores the result, and says where it may not have been read as the user meant.

For a dataset NAME the folder holds:
    NAME.jsonl           every readable row, as a Problem
    index/NAME.jsonl     a line for each of those: its id, its place, and why it is to be dropped, if so
    rejects/NAME.jsonl   the rows that could not be read
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from nudgeflow.config.data import DataSettings, Source
from nudgeflow.config.model import PromptTemplate, cell_text
from nudgeflow.data.duplicates import CONFLICT, REPLACED, DuplicateIndex
from nudgeflow.data.layouts.cells import PROMPT_COLUMNS, TEXT_COLUMNS
from nudgeflow.data.layouts.choices import LIST_COLUMNS
from nudgeflow.data.layouts.general import GOLD_COLUMNS, gold_column
from nudgeflow.data.layouts.problems import CONTEXT_COLUMNS
from nudgeflow.data.readers.folders import unread_names
from nudgeflow.data.rows import Dataset, Row
from nudgeflow.problem import Problem

SAMPLE_ROWS = 1000
LINES_NAMED = 5
LONG_TEXT = 80  # characters
QUESTION_COLUMNS = frozenset({*PROMPT_COLUMNS, *TEXT_COLUMNS, *CONTEXT_COLUMNS, *LIST_COLUMNS, "title", "history"})
MEDIA_COLUMNS = ("image", "images", "audio", "video")
# Words in the name of a column that describes a row or answers it.
NOT_ASKED = re.compile(
    r"(?:^|_)(?:u?u?id|idx|index|url|link|source|path|file|date|time|created|updated|answers?|solutions?|responses?"
    r"|outputs?|rationale|explanation|reasoning|equation|code|tests?|notes?|meta|metadata|info|licen[cs]e)(?:_|$)"
)


class IngestedRow(NamedTuple):
    """A problem read back from ingestion, with where it came from and whether it is dropped."""

    problem: Problem
    line: bytes  # the problem as stored
    place: str
    reason: str | None  # why it is dropped
    detail: str | None


def ingest(
    settings: DataSettings,
    locations: Mapping[str, Path],
    output: Path,
    template: PromptTemplate | None = None,
    is_maths: Mapping[str, bool] | None = None,
) -> dict[str, Any]:
    """Returns {"datasets": {name: {"layout", "rows", "kept", "dropped": {reason: count}, "solutions", "kinds"}}}.

    Where it has any, a dataset also has its "tasks" (see `Problem.task`), its number of "labels", "warnings", and
    the names of "unread" files.
    """
    counts = {
        name: ingest_files(
            name,
            [locations[name]],
            settings.source(name),
            output,
            name in settings.benchmarks,
            template,
            (is_maths or {}).get(name),
        )
        for name in settings.names
    }
    return {"datasets": counts}


def ingest_files(
    name: str,
    paths: list[Path],
    source: Source,
    output: Path,
    keep_duplicates: bool = False,
    template: PromptTemplate | None = None,
    is_maths: bool | None = None,
) -> dict[str, Any]:
    """Write one dataset and return its counts. A benchmark keeps its duplicates, so that its size stays."""
    for folder in ("index", "rejects"):
        (output / folder).mkdir(parents=True, exist_ok=True)
    duplicates, dropped, layouts = DuplicateIndex(), Counter[str](), Counter[str]()
    traits: list[tuple[str, bool]] = []
    warnings, tasks, labels = _Warnings(), set[str](), 0
    with (output / f"{name}.jsonl").open("wb") as problems, _rejects_file(output, name).open("wb") as rejects:
        for row in Dataset(paths, source, template, is_maths).rows():
            warnings.add(row)
            if row.layout:
                layouts[row.layout] += 1
            if problem := row.problem:
                duplicates.add(problem, row.place, row.addition)
                traits.append((problem.kind, problem.has_target))
                tasks.add(problem.task)
                labels = max(labels, 0 if problem.lettered else len(problem.choices))
                problems.write(json_line(replace(problem, dataset=name)))
            elif row.fault:
                dropped[row.fault.reason] += 1
                rejects.write(reject_line(name, row.place, row.fault.reason, row.fault.detail, row.quoted))
    rows = len(traits) + dropped.total()
    kept, disputed = Counter[tuple[str, bool]](), set[str]()
    with (output / "index" / f"{name}.jsonl").open("wb") as index:
        for number, place in enumerate(duplicates.places):
            if (fault := duplicates.fault(number)) and (fault.reason == REPLACED or not keep_duplicates):
                dropped[fault.reason] += 1
                if fault.reason == CONFLICT:
                    disputed.add(duplicates.problem_id(number))
                index.write(json_line([duplicates.problem_id(number), place, fault.reason, fault.detail]))
            else:
                kept[traits[number]] += 1
                index.write(json_line([duplicates.problem_id(number), place, None, None]))
    entries = read_entries(output, name, disputed.__contains__) if disputed else ()
    conflicting = islice((entry.problem for entry in entries if entry.reason != REPLACED), 10 * SAMPLE_ROWS)
    found = {
        "tasks": sorted(tasks) if any(":" in task for task in tasks) else [],
        "labels": labels,
        "warnings": list(warnings.messages(conflicting)),
        "unread": [name for path in paths for name in unread_names(path)],
    }
    return {
        "layout": "+".join(layout for layout, _ in layouts.most_common()) or "unknown",
        "rows": rows,
        "kept": kept.total(),
        "dropped": dict(dropped),
        "solutions": sum(count for (_, solved), count in kept.items() if solved),
        "kinds": {kind: kept[kind, True] + kept[kind, False] for kind, _ in kept},
        **{key: value for key, value in found.items() if value},
    }


def read_entries(ingested: Path, name: str, wanted: Callable[[str], bool] | None = None) -> Iterator[IngestedRow]:
    """The readable rows in order, or only those whose id is wanted."""
    with (ingested / f"{name}.jsonl").open("rb") as lines, (ingested / "index" / f"{name}.jsonl").open("rb") as index:
        for line, note in zip(lines, index, strict=True):
            problem_id, place, reason, detail = orjson.loads(note)
            if wanted is None or wanted(problem_id):
                yield IngestedRow(Problem(**orjson.loads(line)), line, place, reason, detail)


def read_unusable(ingested: Path, name: str) -> Iterator[dict[str, str]]:
    """The rejects that never became a problem."""
    with _rejects_file(ingested, name).open("rb") as lines:
        yield from map(json.loads, lines)


def read_rejects(ingested: Path, name: str) -> Iterator[dict[str, str]]:
    """Every row that ingestion drops."""
    yield from read_unusable(ingested, name)
    for entry in read_entries(ingested, name):
        if entry.reason:
            yield json.loads(entry_reject_line(entry, entry.reason, entry.detail or ""))


def entry_reject_line(entry: IngestedRow, reason: str, detail: str) -> bytes:
    return reject_line(entry.problem.dataset, entry.place, reason, detail, entry.problem.text)


def reject_line(dataset: str, place: str, reason: str, detail: str, row: str) -> bytes:
    reject = {"dataset": dataset, "place": place, "reason": reason, "detail": detail, "row": row[:2000]}
    return json.dumps(reject, ensure_ascii=False).encode(errors="replace") + b"\n"


def json_line(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)


def _rejects_file(ingested: Path, name: str) -> Path:
    return ingested / "rejects" / f"{name}.jsonl"


class _Warnings:
    """Collects signs that a dataset was not read as the user meant, such as a column left out of the prompt."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._more_lines = 0
        self._sampled = 0
        self._unused = Counter[str]()
        self._golds: list[str] = []
        self._ambiguous_indices = set[bool]()

    def add(self, row: Row) -> None:
        if row.warning and len(self._lines) < LINES_NAMED:
            self._lines.append(f"{row.place}: {row.warning}.")
        elif row.warning:
            self._more_lines += 1
        if (problem := row.problem) and problem.lettered:
            numbers = [str(row.record[name]).strip() for name in GOLD_COLUMNS if name in row.record]
            self._ambiguous_indices.add(_is_ambiguous_index(numbers[0] if numbers else "", problem))
        if problem and problem.kind != "code" and self._sampled < SAMPLE_ROWS:
            self._sampled += 1
            self._unused.update(
                column for column, cell in problem.columns.items() if _is_left_out(column, cell, problem)
            )
            if row.layout == "general" and (gold := gold_column(row.record)) and gold not in problem.columns:
                self._golds = [gold, *(name for name in GOLD_COLUMNS if name in problem.columns)]

    def messages(self, conflicting: Iterable[Problem]) -> Iterator[str]:
        """`conflicting` are the rows that give one prompt several answers."""
        yield from self._lines
        if self._more_lines:
            yield f"{self._more_lines:,} more lines have such warnings."
        unused = {column for column, rows in self._unused.items() if rows >= _min_rows(column, self._sampled)}
        for column in sorted(unused.intersection(MEDIA_COLUMNS)):
            yield f"The column `{column}` is not shown to the model, which reads only text."
        for column in sorted(unused.difference(MEDIA_COLUMNS)):
            yield f"The column `{column}` looks like part of the question, but is not in the prompt. {_remedy(column)}"
        for column in _distinguishing_columns(conflicting):
            yield f"Rows with one prompt and several answers are dropped. They differ in `{column}`. {_remedy(column)}"
        if len(self._golds) > 1:
            gold, other = self._golds[:2]
            yield f"The gold is the column `{gold}`. To learn `{other}`, set data.sources.NAME.columns.answer to it."
        if self._ambiguous_indices == {True}:
            yield "The answers are taken to count the options from 0, though none is 0. If not, write them as letters."


def _remedy(column: str) -> str:
    return f'To add it, set model.prompt_template to "{{prompt}}\\n{column}: {{{column}}}".'


def _min_rows(column: str, rows: int) -> float:
    """How many rows must leave the column out for it to get a warning."""
    return 1 if column in QUESTION_COLUMNS or column in MEDIA_COLUMNS else rows / 2


def _is_left_out(column: str, cell: object, problem: Problem) -> bool:
    if not cell or " ".join((text := cell_text(cell)).split()) in " ".join(problem.text.split()):
        return False
    if column in QUESTION_COLUMNS or column in MEDIA_COLUMNS or (column == "subject" and len(text.split()) > 3):
        return True
    return isinstance(cell, str) and len(text) > LONG_TEXT and " " in text and not NOT_ASKED.search(column)


def _is_ambiguous_index(gold: str, problem: Problem) -> bool:
    """Whether the gold was read as an index from 0, though it could also count the options from 1."""
    from_zero = gold.isdigit() and int(gold) == ord(problem.answer) - ord("A")
    return from_zero and int(gold) > 0


def _distinguishing_columns(conflicting: Iterable[Problem]) -> list[str]:
    """The columns in which the rows of at least half of the prompts differ."""
    groups = defaultdict(list)
    for problem in conflicting:
        groups[problem.id].append(problem)
    explained = Counter[str]()
    for rows in groups.values():
        for column in {column for row in rows for column in row.columns if not NOT_ASKED.search(column)}:
            cells = [cell_text(row.columns.get(column)) for row in rows]
            is_shown = all(cell in row.text for cell, row in zip(cells, rows, strict=True))
            explained[column] += len(set(cells)) > 1 and not is_shown
    return sorted(column for column, count in explained.items() if count >= len(groups) / 2)

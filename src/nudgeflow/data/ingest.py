"""Reads each dataset once, and stores the result.

For a dataset NAME the folder holds:
    NAME.jsonl           every readable row, as a Problem
    index/NAME.jsonl     a line for each of those: its place, and why it is to be dropped, if so
    rejects/NAME.jsonl   the rows that could not be read
The first two are compressed if they are large.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from nudgeflow.config.data import DataSettings, Source
from nudgeflow.config.model import PromptTemplate
from nudgeflow.data.duplicates import REPLACED, DuplicateIndex
from nudgeflow.data.inference import open_dataset
from nudgeflow.data.readers.folders import unread_names
from nudgeflow.problem import LabelsOnce, Problem
from nudgeflow.system.lines import LineWriter, read_lines


class IngestedRow(NamedTuple):
    """A problem read back from ingestion, with where it came from and whether it is dropped."""

    problem: Problem
    size: int  # in bytes, as a line of JSON
    place: str
    reason: str | None  # why it is dropped
    detail: str | None


class ProblemWriter(LineWriter):
    """Writes what `read_problems` reads."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._labels = LabelsOnce()
        self.rows = 0

    def add(self, problem: Problem) -> None:
        self.write(json_line(self._labels.row(problem)))
        self.rows += 1


def ingest(
    settings: DataSettings,
    locations: Mapping[str, Path],
    output: Path,
    template: PromptTemplate | None = None,
    is_maths: Mapping[str, bool] | None = None,
) -> dict[str, Any]:
    """Returns {"datasets": {name: {"layout", "rows", "kept", "dropped": {reason: count}, "solutions", "kinds"}}}.

    Where it has any, a dataset also has its "tasks" (see `Problem.task`), its number of "labels", and the names
    of "unread" files.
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
    tasks, labels = set[str](), 0
    with ProblemWriter(output / f"{name}.jsonl") as problems, _rejects_file(output, name).open("wb") as rejects:
        for row in open_dataset(paths, source, template, is_maths).rows():
            if row.layout:
                layouts[row.layout] += 1
            if problem := row.problem:
                duplicates.add(problem, row.place, row.addition)
                traits.append((problem.kind, problem.has_target))
                tasks.add(problem.task)
                labels = max(labels, 0 if problem.lettered else len(problem.choices))
                problems.add(replace(problem, dataset=name))
            elif row.fault:
                dropped[row.fault.reason] += 1
                rejects.write(reject_line(name, row.place, row.fault.reason, row.fault.detail, row.quoted))
    rows = len(traits) + dropped.total()
    kept = Counter[tuple[str, bool]]()
    with LineWriter(_index_file(output, name)) as index:
        for number, place in enumerate(duplicates.places):
            if (fault := duplicates.fault(number)) and (fault.reason == REPLACED or not keep_duplicates):
                dropped[fault.reason] += 1
                index.write(json_line([place, fault.reason, fault.detail]))
            else:
                kept[traits[number]] += 1
                index.write(json_line([place, None, None]))
    found = {
        "tasks": sorted(tasks) if any(":" in task for task in tasks) else [],
        "labels": labels,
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
    labels = LabelsOnce()
    for line, note in zip(read_lines(ingested / f"{name}.jsonl"), read_lines(_index_file(ingested, name)), strict=True):
        row = labels.restore(orjson.loads(line))
        if wanted is None or wanted(row["id"]):
            yield IngestedRow(Problem(**row), len(line), *orjson.loads(note))


def read_places(ingested: Path, name: str) -> Iterator[str]:
    """Where each readable row came from."""
    return (orjson.loads(note)[0] for note in read_lines(_index_file(ingested, name)))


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


def _index_file(ingested: Path, name: str) -> Path:
    return ingested / "index" / f"{name}.jsonl"


def _rejects_file(ingested: Path, name: str) -> Path:
    return ingested / "rejects" / f"{name}.jsonl"

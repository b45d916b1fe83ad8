"""What a dataset holds, read back from the output of ingestion: its files, its columns and its first rows."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nudgeflow.data.ingest import read_entries, read_unusable
from nudgeflow.data.readers.folders import find_files
from nudgeflow.problem import Problem

PREVIEW_ROWS = 20
TYPES = {str: "string", bool: "boolean", int: "long", float: "double"}  # in MLflow's words


@dataclass(frozen=True)
class Contents:
    rows_by_file: dict[str, int]
    first_rows: list[dict[str, Any]]

    @property
    def columns(self) -> dict[str, str]:
        """Those of the first rows, each with its type."""
        names = dict.fromkeys(name for row in self.first_rows for name in row)
        return {name: _type_of([row.get(name) for row in self.first_rows]) for name in names}


def problem_contents(ingested: Path, name: str, location: Path) -> Contents:
    places = chain(
        (entry.place for entry in read_entries(ingested, name)),
        (reject["place"] for reject in read_unusable(ingested, name)),
    )
    first = [_as_row(entry.problem) for entry in islice(read_entries(ingested, name), PREVIEW_ROWS)]
    return Contents(_count(places, find_files(location), location), first)


def demonstration_contents(ingested: Path, name: str, location: Path) -> Contents:
    from nudgeflow.data.demonstrations.files import files_of
    from nudgeflow.data.demonstrations.ingest import read_ingested

    places = (step["place"] for step in read_ingested(ingested, name))
    steps = islice(read_ingested(ingested, name), PREVIEW_ROWS)
    first = [{column: step[column] for column in ("episode", "step", "instruction", "action")} for step in steps]
    return Contents(_count(places, files_of(location), location), first)


def _as_row(problem: Problem) -> dict[str, Any]:
    return (problem.cells or {"prompt": problem.prompt, "answer": problem.reference}) | problem.columns


def _count(places: Iterable[str], files: Iterable[Path], location: Path) -> dict[str, int]:
    """A place is a file's name and a position in it. Either may hold the comma that parts them."""
    names = (file.name if file == location else file.relative_to(location) for file in files)
    counts = {os.fsencode(name).decode(errors="replace"): 0 for name in names}
    for place in places:
        while place not in counts and ", " in place:
            place = place.rpartition(", ")[0]
        counts[place] = counts.get(place, 0) + 1
    return counts


def _type_of(values: list[Any]) -> str:
    types = {TYPES.get(type(value), "any") for value in values if value is not None}
    return types.pop() if len(types) == 1 else "any"

"""A dataset's page in the ingest run: its files, columns and first rows. Later stages' keys cover it."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nudgeflow.data.ingest import read_entries, read_places, read_unusable
from nudgeflow.data.readers.folders import find_files
from nudgeflow.problem import Problem

PREVIEW_ROWS = 20
TYPES = {str: "string", bool: "boolean", int: "long", float: "double"}  # in MLflow's words

PAGES = "datasets"
CELL_LENGTH = 500
STYLE = (
    "body{font:14px system-ui,sans-serif;margin:16px;color:#222;background:#fff}table{border-collapse:collapse}"
    "th,td{border:1px solid #ccc;padding:4px 8px;text-align:left;vertical-align:top;white-space:pre-wrap}"
)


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
        read_places(ingested, name),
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


def dataset_page(name: str) -> str:
    """Its path in the stage's output, and among the run's artifacts."""
    return f"{PAGES}/{name}.html"


def render_dataset(name: str, contents: "Contents", count: Mapping[str, Any]) -> str:
    dropped = "".join(f", {rows:,} dropped ({reason})" for reason, rows in count["dropped"].items())
    columns = list(contents.columns)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(name)}</title><style>{STYLE}</style>',
        f"<h1>{escape(name)}</h1>",
        f"<p>{count['rows']:,} rows: {count['kept']:,} kept{escape(dropped)}.</p>",
        "<h2>Files</h2>",
        _table(["File", "Rows"], ([file, f"{rows:,}"] for file, rows in contents.rows_by_file.items())),
        "<h2>First rows</h2>",
        _table(columns, ([row.get(column, "") for column in columns] for row in contents.first_rows)),
    ]
    return "\n".join(parts) + "\n"


def _table(header: list[str], rows: Iterable[list[Any]]) -> str:
    lines = [_row("th", header), *(_row("td", row) for row in rows)]
    return "<table>\n" + "\n".join(lines) + "\n</table>"


def _row(tag: str, cells: list[Any]) -> str:
    texts = (cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False) for cell in cells)
    clipped = (text[:CELL_LENGTH] + "…" * (len(text) > CELL_LENGTH) for text in texts)
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in clipped) + "</tr>"

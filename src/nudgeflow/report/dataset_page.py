"""A dataset's page in the ingest run. Later stages' keys cover it, so it says only what the rows themselves do."""

import json
from collections.abc import Iterable, Mapping
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nudgeflow.report.dataset_contents import Contents

PAGES = "datasets"
CELL_LENGTH = 500
STYLE = (
    "body{font:14px system-ui,sans-serif;margin:16px;color:#222;background:#fff}table{border-collapse:collapse}"
    "th,td{border:1px solid #ccc;padding:4px 8px;text-align:left;vertical-align:top;white-space:pre-wrap}"
)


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

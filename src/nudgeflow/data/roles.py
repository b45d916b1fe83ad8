"""Puts a row's cells under the names of their roles, and makes one prompt of those that belong to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nudgeflow.config.data import ColumnRole
from nudgeflow.config.model import PromptTemplate, cell_text
from nudgeflow.data.layouts.cells import as_json, unpack
from nudgeflow.data.layouts.problems import NAMESAKES, ROLES
from nudgeflow.data.records import Record, UnusableRowError, column_name
from nudgeflow.errors import InputError

Roles = Mapping[ColumnRole, Sequence[str]]

JOINED_ROLES = ("title", "context", "choices")  # a file needs all of their columns
OWN_PROMPT = "prompt"  # the template's placeholder for whichever column holds it
MIN_REPEATED_WORDS = 3  # fewer may stand in the question by chance
EMPTY_CONTEXTS = ("", "[]", "{}", "<noinput>")


def names_of(named: str) -> tuple[str, str]:
    """`Result.value` is a column of that name, or else a path into the column `result`."""
    return column_name(named), column_name(named.partition(".")[0])


def shown_columns(template: PromptTemplate | None) -> list[str]:
    """Empty for a template that only wraps the row's own prompt."""
    names = [column_name(column) for column in template.columns] if template else []
    return [] if names == [OWN_PROMPT] else names


def check_shown(template: PromptTemplate | None, file: Path, columns: Sequence[str]) -> None:
    if missing := [name for name in shown_columns(template) if name not in columns and name != OWN_PROMPT]:
        raise InputError(
            f"model.prompt_template has {{{missing[0]}}}, but {file} has no such column. Use {{prompt}} or some of: "
            f"{', '.join(columns)}. For the braces themselves, write {{{{{missing[0]}}}}}."
        )


def is_conversation(cell: object) -> bool:
    return isinstance(cell, list | dict) or (isinstance(cell, str) and cell.startswith(('[{"', "[{'")))


class Arrangement:
    """The roles of one file's columns. A column with no role stays under its own name."""

    def __init__(self, roles: Roles, template: PromptTemplate | None = None) -> None:
        self._shown = shown_columns(template)
        self._template = template if self._shown else None
        self._title, self._context = roles.get("title", ()), roles.get("context", ())
        self._roles = {role: named for role, named in roles.items() if role not in ("title", "context", "unused")}
        self._moved = {column_name(column) for named in self._roles.values() for column in named}
        if gold := next((column for column in roles.get("answer", ()) if column_name(column) in self._shown), None):
            raise InputError(f"model.prompt_template has {{{gold}}}, which would show the model its answer. Remove it.")

    def cells(self, record: Record) -> Record:
        cells = {column: cell for column, cell in record.items() if column not in self._moved}
        if not ROLES.isdisjoint(cells):
            cells[NAMESAKES] = {column: cells.pop(column) for column in list(cells) if column in ROLES}
        for role, named in self._roles.items():
            if found := [cell_at(record, column) for column in named if not record.keys().isdisjoint(names_of(column))]:
                cells[role] = _options(found) if role == "choices" and len(named) > 1 else _first_filled(found)
        if self._template:
            cells["prompt"] = self._filled_template(self._template, record, cells)
        elif (self._title or self._context) and "prompt" in cells and not is_conversation(cells["prompt"]):
            cells["prompt"] = self._joined(record, cells["prompt"])
        return cells

    def _filled_template(self, template: PromptTemplate, record: Record, cells: Record) -> str | None:
        if isinstance(cells.get("prompt"), list) and "role" in str(cells["prompt"][:1]):
            raise InputError("The rows are conversations, so model.prompt_template can have no column but {prompt}.")
        known = record | {role: cells[role] for role in self._roles if role in cells}
        filling = {column: as_json(known.get(column_name(column))) for column in template.columns}
        return template.fill(filling) if any(map(cell_text, filling.values())) else None

    def _joined(self, record: Record, own: Any) -> str:
        title = _first_filled([cell_at(record, column) for column in self._title])
        prompt = "\n\n".join(filter(None, (cell_text(as_json(cell)) for cell in (title, own))))
        for column in self._context if prompt else ():
            text, name = cell_text(as_json(cell_at(record, column))), column_name(column)
            is_there = text in prompt and len(text.split()) >= MIN_REPEATED_WORDS
            if text not in EMPTY_CONTEXTS and not is_there:
                prompt += "\n\n" + (text if name == "input" else f"{name.capitalize()}: {text}")
        return prompt


def cell_at(record: Record, column: str) -> Any:
    """The cell of a column, or of a dotted path into nested objects."""
    whole, root = names_of(column)
    if whole in record:
        return record[whole]
    cell = record.get(root)
    for key in column.split(".")[1:]:
        try:
            cell = unpack(cell)
        except UnusableRowError:
            return None
        cell = cell.get(key) if isinstance(cell, dict) else None
    return cell


def _first_filled(cells: list[Any]) -> Any:
    return next((cell for cell in cells if cell is not None and cell != ""), None)


def _options(cells: list[Any]) -> list[Any]:
    """A row may have fewer options than its file has columns for."""
    while cells and cells[-1] in (None, ""):
        cells.pop()
    return cells

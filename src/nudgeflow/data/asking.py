"""Describes how a model's training rows became requests, and asks any later row in that same way."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nudgeflow.config.data import DataSettings, Source
from nudgeflow.config.model import cell_text
from nudgeflow.config.task_record import ASKING_ROLES, TaskRecord, asking_roles
from nudgeflow.data.layouts.cells import PROMPT_COLUMNS, TEXT_COLUMNS
from nudgeflow.data.layouts.problems import CONTEXT_COLUMNS
from nudgeflow.data.records import UnusableRowError, column_name
from nudgeflow.data.rows import HEADINGS, OWN_PROMPT, read_record
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem

SAMPLE_ROWS = 200
IMPLICIT_COLUMNS = frozenset({*CONTEXT_COLUMNS, *HEADINGS})  # these enter the prompt wherever a file has them


class CannotAskError(InputError):
    """A row lacks what a model's prompt is made of."""


def describe_task(task: TaskRecord, rows: Sequence[Problem]) -> TaskRecord:
    """The record, completed with the training rows' columns, labels and tools."""
    columns = dict.fromkeys(column for row in rows for column in _cells(row))
    labels = Counter({row.id: row.label for row in rows if row.label}.values())
    shares_tools = bool(rows) and all(row.tools == rows[0].tools for row in rows)
    found: dict[str, Any] = {"columns": sorted(columns), "labels": dict(sorted(labels.items()))}
    found |= {"adds_text": any(row.kind == "code" or row.lettered for row in rows)}
    found |= {"tools": task.tools or (rows[0].tools if shares_tools else [])}
    return task.model_copy(update=found | _prompt_parts(task, rows[:: len(rows) // SAMPLE_ROWS + 1]))


def _prompt_parts(task: TaskRecord, rows: Sequence[Problem]) -> dict[str, list[str]]:
    """The columns that make the prompts. Empty unless every prompt is just the same columns joined together."""
    known = [parts for row in rows if (parts := _parts_of(task, row))]
    if len(known) < len(rows) or len({tuple(columns[-1:]) for columns, _ in known}) != 1:
        return {}
    context = {column for _, columns in known for column in columns}
    return {
        "prompt_columns": max((columns for columns, _ in known), key=len),
        "context_columns": [column for column in CONTEXT_COLUMNS if column in context],
    }


def _parts_of(task: TaskRecord, row: Problem) -> tuple[list[str], list[str]] | None:
    cells, named = _cells(row), column_name(task.roles.get(row.dataset, {}).get("prompt", ""))
    own = [name for name in ([named] if named else (*PROMPT_COLUMNS, *TEXT_COLUMNS)) if name in cells][:1]
    own = [name for name in PROMPT_COLUMNS if name in row.cells and cells[name] and not named][:1] or own
    if _template_columns(task):
        return own, []
    headed = own and not named and own[0] not in PROMPT_COLUMNS
    prompt = [name for name in HEADINGS if headed and name in cells][:1] + own
    context = [name for name in CONTEXT_COLUMNS if name in cells and name not in own]
    rest = next(message["content"] for message in reversed(row.messages) if message["role"] == "user")
    for name in (*prompt, *context):
        rest = rest.replace(f"\n\n{name.capitalize()}: {cell_text(cells[name])}", "", name in context)
        rest = rest.replace(cell_text(cells[name]), "", 1)
    return (prompt, context) if own and not rest.strip() else None


def ask_as(task: TaskRecord, rows: Sequence[Problem], read_as: TaskRecord, data: DataSettings) -> dict[str, Problem]:
    """By id, rows that were read for one task, with the prompt and the id that they would have had for another.

    A row that has no such prompt is left out. If none has, that raises `CannotAskError`.
    """
    asked, obstacle = {}, None
    for row in rows:
        try:
            asked[row.id] = row if _is_same_form(task, read_as, row) else _read_again(task, row, data)
        except CannotAskError as error:
            obstacle = obstacle or error
    if obstacle and not asked:
        raise obstacle
    return asked


def _is_same_form(task: TaskRecord, read_as: TaskRecord, row: Problem) -> bool:
    bodies = {each.template.body if each.template and _template_columns(each) else None for each in (task, read_as)}
    roles = read_as.roles.get(row.dataset)
    same_roles = roles is None or task.roles.get(row.dataset, roles) == roles
    return len(bodies) == 1 and same_roles and (bodies != {None} or not _unknown_columns(task, row))


def _read_again(task: TaskRecord, row: Problem, data: DataSettings) -> Problem:
    cells, source = _cells(row), data.source(row.dataset)
    if missing := [name for name in _template_columns(task) if name not in cells and name != OWN_PROMPT]:
        raise CannotAskError(f"its prompt template needs the column {missing[0]!r}, which {row.dataset} lacks")
    if not row.cells and row.kind == "code":
        raise CannotAskError(f"it was trained with another prompt, and the problems of {row.dataset} are code")
    known = {name: cell for name, cell in cells.items() if name not in _unknown_columns(task, row)}
    others = {role: column for role, column in source.columns.items() if role not in ASKING_ROLES}
    # If a column has been renamed since, the settings say what it is called now.
    for record, roles in ((known, task.roles.get(row.dataset)), (cells, asking_roles(source.columns))):
        with suppress(UnusableRowError):
            if roles is not None:
                mapping: Mapping[Any, str] = others | roles
                read = read_record(record, Source(layout=source.layout, columns=dict(mapping)), task.template)
                return replace(row, id=read.id, prompt=read.prompt)
    raise CannotAskError(f"its prompt cannot be made from the row {row.text[:60]!r} of {row.dataset}")


def _cells(row: Problem) -> dict[str, Any]:
    return row.columns | row.cells


def _template_columns(task: TaskRecord) -> list[str]:
    """Empty for a template that only wraps the row's own prompt."""
    names = [column_name(column) for column in task.template.columns] if task.template else []
    return [] if names == [OWN_PROMPT] else names


def _unknown_columns(task: TaskRecord, row: Problem) -> set[str]:
    """The columns that have become part of a dataset's prompts since the model was trained on it."""
    if task.columns is None or row.dataset not in task.roles:
        return set()
    return set(IMPLICIT_COLUMNS.intersection(row.columns).difference(task.columns))

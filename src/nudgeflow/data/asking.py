"""Describes how a model's training rows became requests, and asks any later row in that same way."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nudgeflow.config.data import DataSettings, Reading, Source
from nudgeflow.config.model import PromptTemplate
from nudgeflow.config.task_record import ASKING_ROLES, TaskRecord, asking_roles
from nudgeflow.data.headers import layouts_of, roles_by_headers
from nudgeflow.data.layouts import first_fitting
from nudgeflow.data.records import Record, UnusableRowError, column_name
from nudgeflow.data.roles import OWN_PROMPT, Arrangement, Roles, is_conversation, shown_columns
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem

SAMPLE_ROWS = 200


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
    task = task.model_copy(update=found)
    return task.model_copy(update=_prompt_parts(task, rows[:: len(rows) // SAMPLE_ROWS + 1]))


def _prompt_parts(task: TaskRecord, rows: Sequence[Problem]) -> dict[str, list[str]]:
    """The columns that make the prompts. Empty unless every prompt is just the same columns joined together."""
    found = set()
    for row in rows:
        roles, cells = _roles(task.roles.get(row.dataset, {}), _cells(row), task), _cells(row)
        title, own, context = (
            [column_name(name) for name in roles.get(role, ())] for role in ("title", "prompt", "context")
        )
        if len(own) != 1 or own[0] not in cells or is_conversation(cells[own[0]]) or cells.get("history"):
            return {}
        found.add((tuple(own), ()) if shown_columns(task.template) else ((*title[:1], *own), tuple(context)))
    if len(found) != 1:
        return {}
    [(prompt, added)] = found
    return {"prompt_columns": list(prompt), "context_columns": list(added)}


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
    bodies = {
        each.template.body if each.template and shown_columns(each.template) else None for each in (task, read_as)
    }
    roles = read_as.roles.get(row.dataset)
    if len(bodies) > 1 or roles is None or row.kind == "code":
        return len(bodies) == 1
    own = task.roles.get(row.dataset, roles)
    # Formats 1 and 2 kept no cells, and only the roles that were named.
    return own == roles or (not row.cells and (own.items() <= roles.items() or roles.items() <= own.items()))


def _read_again(task: TaskRecord, row: Problem, data: DataSettings) -> Problem:
    cells, source = _cells(row), data.source(row.dataset)
    if missing := [name for name in shown_columns(task.template) if name not in cells and name != OWN_PROMPT]:
        raise CannotAskError(f"its prompt template needs the column {missing[0]!r}, which {row.dataset} lacks")
    if not row.cells and row.kind == "code":
        raise CannotAskError(f"it was trained with another prompt, and the problems of {row.dataset} are code")
    others = {role: named for role, named in source.columns.items() if role not in (*ASKING_ROLES, "unused")}
    # If a column has been renamed since, the settings say what it is called now.
    for asking in (task.roles.get(row.dataset), asking_roles(source.columns)):
        with suppress(UnusableRowError):
            if asking is not None:
                read = _read(cells, _roles(others | asking, cells, task), source, task.template)
                return replace(row, id=read.id, prompt=read.prompt)
    raise CannotAskError(f"its prompt cannot be made from the row {row.text[:60]!r} of {row.dataset}")


def _roles(columns: dict[Any, Any], cells: Record, task: TaskRecord) -> Roles:
    """An earlier release recorded only the roles that its user named, and went by the headers for the others."""
    roles = Reading(columns=columns).roles
    if task.columns is not None and "prompt" in roles:
        return roles
    return roles_by_headers([cells], roles, shown_columns(task.template))


def read_record(record: Record, source: Source, template: PromptTemplate | None) -> Problem:
    """One row on its own, for its prompt. Raises `UnusableRowError`."""
    roles = source.roles if source.is_complete else roles_by_headers([record], source.roles, shown_columns(template))
    return _read(record, roles, source, template)


def _read(record: Record, roles: Roles, source: Source, template: PromptTemplate | None) -> Problem:
    cells = Arrangement(roles, template).cells(record)
    names = source.layouts or layouts_of([record], roles, shown_columns(template), source.roles) or ["chat"]
    return first_fitting(names, cells).parser(source, [cells])(cells)


def _cells(row: Problem) -> dict[str, Any]:
    return row.columns | row.cells

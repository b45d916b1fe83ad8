"""Finds a row's prompt among its columns, or writes it by the user's template."""

from pathlib import Path

from nudgeflow.config.data import Source
from nudgeflow.config.prompt_template import PromptTemplate, cell_text
from nudgeflow.data.layouts.cells import PROMPT_COLUMNS, TEXT_COLUMNS, as_json, first_cell, without
from nudgeflow.data.layouts.general import gold_column
from nudgeflow.data.layouts.problems import TEMPLATED
from nudgeflow.data.records import Record, column_name
from nudgeflow.system.errors import InputError

OWN_PROMPT = "prompt"  # the placeholder for whichever column holds it
HEADINGS = ("subject", "title")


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

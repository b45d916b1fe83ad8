"""`data.group_by`: the key that the rows of one customer, or of any other value of a column, share."""

from collections.abc import Iterable

from nudgeflow.config.loading import suggest
from nudgeflow.data.identity import digest, gold_key
from nudgeflow.data.ingest import IngestedRow
from nudgeflow.data.layouts.golds import label_text
from nudgeflow.data.records import column_name
from nudgeflow.system.errors import InputError


def group_keys(entries: Iterable[IngestedRow], group_by: str, name: str, is_required: bool) -> dict[str, str]:
    """By row id, empty where the cell is. A prompt's first row decides, so a repeat or a correction moves nothing."""
    column, keys = column_name(group_by), dict[str, str]()
    columns_by_file: dict[str, dict[str, None]] = {}
    for problem, _, place, _, _ in entries:
        if problem.id not in keys:
            cells = problem.cells | problem.columns
            columns_by_file.setdefault(place.rpartition(", ")[0], {}).update(dict.fromkeys(cells))
            value = "" if cells.get(column) is None else gold_key(label_text(cells[column]))
            keys[problem.id] = value and digest(f"group\n{value}")
    for file, columns in columns_by_file.items() if is_required else ():
        if column not in columns:
            raise InputError(
                f"`data.group_by` names {group_by!r}, but {file} of the dataset {name!r} has no such column. "
                f"Add it, empty where it is not known, or change the setting. {suggest(column, columns)}"
            )
    if is_required and keys and not any(keys.values()):
        raise InputError(f"`data.group_by` names {group_by!r}, which is empty in all of {name!r}. Name another column.")
    return keys

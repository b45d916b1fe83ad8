"""Label Studio's exports: JSON, JSON-MIN and CSV."""

from collections.abc import Iterable
from typing import Any

from nudgeflow.data.readers.json_files import parse_cell
from nudgeflow.data.records import SKIPPED, Record, UnusableRowError, column_name

FLAT_SIGNATURE = frozenset({"annotation_id", "annotator", "lead_time"})
BOOKKEEPING = FLAT_SIGNATURE | {"id", "created_at", "updated_at", "agreement"}
CLASS_TYPES = ("choices", "taxonomy", "rating")


def is_task(record: Record) -> bool:
    annotations = record.get("annotations")
    if not isinstance(record.get("data"), dict) or not isinstance(annotations, list):
        return False
    return all(isinstance(each, dict) and isinstance(each.get("result"), list) for each in annotations)


def is_flat(record: Record) -> bool:
    return record.keys() >= FLAT_SIGNATURE


def control_columns(tasks: Iterable[Record]) -> dict[str, str]:
    """The column for each control of the form: its own name, unless it is plainly the label or the answer."""
    types = {
        _control(result): result.get("type")
        for task in filter(is_task, tasks)
        for annotation in _annotations(task)
        for result in _results(annotation)
    }
    classes = [name for name, kind in types.items() if kind in CLASS_TYPES]
    if len(classes) == 1 and ("label" not in types or classes == ["label"]):
        return {classes[0]: "label"}
    return dict.fromkeys(types, "answer") if len(types) == 1 else {}


def from_task(task: Record, columns: dict[str, str]) -> list[Record]:
    """A row for each annotation, so that annotators who disagree are counted like any rows that do."""
    if not (annotations := _annotations(task)):
        raise _skipped()
    data = {column_name(key): cell for key, cell in task["data"].items()}
    records = []
    for annotation in [each for each in annotations if each.get("ground_truth")] or annotations:
        given: dict[str, list[Any]] = {}
        for result in _results(annotation):
            given.setdefault(columns.get(_control(result), _control(result)), []).append(result["value"])
        cells = dict.fromkeys(columns.values()) | {column: _cell(values) for column, values in given.items()}
        own = {f"_{key}" if key in cells else key: cell for key, cell in data.items()}  # such as an earlier label
        records.append({"_id": task.get("id")} | own | cells)
    return records


def from_flat(record: Record) -> list[Record]:
    """These exports do not say which columns were annotated, so each keeps its name."""
    if record["annotation_id"] in (None, "") or str(record.get("was_cancelled")).lower() == "true":
        raise _skipped()
    return [{f"_{key}" if key in BOOKKEEPING else key: _unwrapped(cell) for key, cell in record.items()}]


def _annotations(task: Record) -> list[Record]:
    return [each for each in task["annotations"] if _results(each) and not each.get("was_cancelled")]


def _results(annotation: Record) -> list[Record]:
    """A relation between two regions has no value."""
    return [each for each in annotation["result"] if isinstance(each, dict) and isinstance(each.get("value"), dict)]


def _control(result: Record) -> str:
    return column_name(str(result.get("from_name")))


def _unwrapped(cell: Any) -> Any:
    """One choice or text is bare. Anything else keeps the tool's wrapper, which CSV holds as JSON."""
    value = parse_cell(cell)
    values = value if isinstance(value, list) else [value]
    return _cell(values) if values and all(isinstance(each, dict) and _items(each) for each in values) else cell


def _cell(values: list[Record]) -> Any:
    items = [item for value in values for item in _items(value) or [value]]
    return items[0] if len(items) == 1 and not isinstance(items[0], dict) else items


def _items(value: Record) -> list[Any]:
    """What one result says. Empty for a kind that is not known."""
    match value:
        case {"labels": list(labels), "text": str(text), "start": _}:
            return [{"text": text, "label": label} for label in labels]
        case {"choices": list(items)} | {"text": list(items)}:
            return items
        case {"taxonomy": list(paths)}:
            return [" > ".join(map(str, path)) if isinstance(path, list) else path for path in paths]
        case {"rating": number} | {"number": number} if len(value) == 1:
            return [number]
    return []


def _skipped() -> UnusableRowError:
    return UnusableRowError(SKIPPED, "the task was skipped, or has no annotation")

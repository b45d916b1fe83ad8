"""Recognises a tool's export by its fixed signature, and makes flat records of it, so that no layout knows a tool.

The user's own fields keep their names. A tool's bookkeeping is dropped, or begins with `_`.
"""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from nudgeflow.config.data import Source
from nudgeflow.data.readers import label_studio, request_logs
from nudgeflow.data.readers.empty_cells import Read
from nudgeflow.data.readers.json_files import parse_cell
from nudgeflow.data.records import SKIPPED, RawRow, Record, UnusableRowError, column_name
from nudgeflow.errors import InputError

PRODIGY_VERDICTS = ("accept", "reject", "ignore")
PRODIGY_MARKS = ("_input_hash", "_task_hash", "_view_id", "accept")
PRODIGY_KEYS = (
    *("answer", "accept", "options", "label", "spans", "tokens", "config", "versions", "sessions", "flagged"),
    *("user_input", "field_id", "field_label", "field_rows", "field_placeholder", "field_autofocus"),
    *("score", "priority", "view_id", "meta"),
)
SPIDER_KEYS = ("query", "sql", "evidence", "query_toks", "query_toks_no_value", "question_toks", "evidence_toks")


def flatten_exports(path: Path, source: Source, read: Read) -> Iterator[RawRow]:
    controls = cache(lambda: label_studio.control_columns(row.record for row in read() if not row.fault))
    named = (column for role, columns in source.roles.items() if role != "unused" for column in columns)
    mapped, wants_raw = {column_name(column).split(".")[0] for column in named}, None
    for row in read():
        if request_logs.is_batch_output(row.record):
            raise InputError(
                f"{path} is a batch's output, which has no prompts. Join each row to the input file's row with its "
                "`custom_id`, so that it has both `body` and `response`."
            )
        try:
            records = None if row.fault else _flat_records(row.record, controls)
        except UnusableRowError as fault:
            records, row.fault = None, fault.with_traceback(None)
        if records and wants_raw is None:  # whoever maps the tool's own columns gets them, in every row
            wants_raw = bool(mapped & (row.record.keys() - records[0].keys()))
        if records is None or wants_raw:
            yield row
        else:
            yield from (RawRow(row.position, record) for record in records)


def _flat_records(record: Record, controls: Callable[[], dict[str, str]]) -> list[Record] | None:
    """None for a row of no tool."""
    if label_studio.is_task(record):
        return label_studio.from_task(record, controls())
    if label_studio.is_flat(record):
        return label_studio.from_flat(record)
    if record.get("answer") in PRODIGY_VERDICTS and not record.keys().isdisjoint(PRODIGY_MARKS):
        return [_from_prodigy(record)]
    if "db_id" in record and "question" in record and "answer" not in record and ("query" in record or "sql" in record):
        return [_from_spider(record)]
    if "rejected_response" in record or "rejected_messages" in record:
        return _from_swift(record)
    return request_logs.from_log(record)


def _without(record: Record, *columns: str) -> Record:
    return {column: cell for column, cell in record.items() if column not in columns}


def _objects(cell: Any) -> list[Record]:
    return [each for each in cell if isinstance(each, dict)] if isinstance(cell, list) else []


def _from_prodigy(task: Record) -> Record:
    """Its `answer` is the button that the annotator pressed."""
    if task["answer"] != "accept":
        raise UnusableRowError(SKIPPED, f"the annotator chose to {task['answer']} it")
    meta = task["meta"] if isinstance(task.get("meta"), dict) else {}
    flat = {f"_{column_name(key)}": cell for key, cell in meta.items()} | _without(task, *PRODIGY_KEYS)
    if isinstance(accepted := task.get("accept"), list):
        names = {str(option.get("id")): option.get("text") for option in _objects(task.get("options"))}
        labels = [each if isinstance(each, str) else names.get(str(each)) or str(each) for each in accepted]
        is_multiple = isinstance(task.get("config"), dict) and task["config"].get("choice_style") == "multiple"
        flat["label"] = labels if is_multiple or len(labels) > 1 else next(iter(labels), None)
    elif "label" in task:
        flat["label"] = task["label"]
    if "user_input" in task:
        flat["answer"] = task["user_input"]
    elif "label" not in flat and ("spans" in task or "tokens" in task):
        flat["answer"] = [_entity(str(task.get("text")), span) for span in _objects(task.get("spans"))]
    return flat


def _entity(text: str, span: Record) -> Record:
    start, end = span.get("start"), span.get("end")
    if not isinstance(start, int) or not isinstance(end, int):
        raise UnusableRowError("invalid span", "give each span its `start` and `end`")
    return {"text": text[start:end], "label": span.get("label")}


def _from_spider(record: Record) -> Record:
    """In Spider, `sql` is the parse tree of `query`. In BIRD it is the query, and `evidence` explains the question."""
    flat = _without(record, *SPIDER_KEYS) | {"answer": record["query" if "query" in record else "sql"]}
    if "evidence" in record:
        parts = (record.get("context"), record["evidence"])
        flat["context"] = "\n\n".join(str(part) for part in parts if part)
    return flat


def _from_swift(record: Record) -> list[Record] | None:
    """ms-swift's pairs end their conversation with the chosen reply."""
    if "chosen" in record or not ("messages" in record or "response" in record):
        return None
    flat = _without(record, "rejected_response", "rejected_messages", "response")
    rejected = record.get("rejected_messages") or record.get("rejected_response")
    if "messages" not in record:
        return [flat | {"chosen": record["response"], "rejected": rejected}]
    messages = _objects(parse_cell(record["messages"]))
    if record.get("rejected_messages"):
        return [flat | {"chosen": messages, "rejected": rejected}]
    asked = len(messages)
    while asked and messages[asked - 1].get("role") in ("assistant", "tool_call"):
        asked -= 1
    return [flat | {"messages": messages[:asked], "chosen": messages[asked:], "rejected": rejected}]

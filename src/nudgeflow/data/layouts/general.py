"""The layout of any other task: a prompt, and a gold that is a label, a text, a query or any JSON value."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

from nudgeflow.data.layouts.cells import (
    ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    as_json,
    as_text,
    first_column,
    without,
)
from nudgeflow.data.layouts.golds import Task, as_structure, infer_task, label_text, shape_of
from nudgeflow.data.layouts.maths import SPREADSHEET_ERROR, has_marked_reply, is_bare_answer
from nudgeflow.data.layouts.messages import is_more_than_text
from nudgeflow.data.layouts.problems import TEMPLATED, make_problem, prompt_and_turn
from nudgeflow.data.readers.json_files import parse_json
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Problem
from nudgeflow.rewards.labels import label_key
from nudgeflow.rewards.matching import gold_queries

TARGET_COLUMNS = ("output", "target", "expected", "expected_output", "record", "json", "sql", "query", "summary")
LABEL_COLUMNS = ("label_text", "label_name", "label", "labels", "class", "intent", "sentiment")
# These are the gold only where nothing else is. Beside a `prompt`, they describe it.
TOPIC_COLUMNS = ("category", "topic", "tag", "tags", "team", "queue", "department", "priority")
GOLD_COLUMNS = (*ANSWER_COLUMNS, *LABEL_COLUMNS, *TARGET_COLUMNS, *TOPIC_COLUMNS)


def gold_column(record: Record) -> str | None:
    """By the columns that the row has, so that an empty cell never makes another column the gold."""
    if not record.keys().isdisjoint(ANSWER_COLUMNS):
        return first_column(record, ANSWER_COLUMNS) or next(name for name in ANSWER_COLUMNS if name in record)
    prompt = next((name for name in PROMPT_COLUMNS if name in record), None)
    others = (*LABEL_COLUMNS, *TARGET_COLUMNS, *TOPIC_COLUMNS, "solution")
    shown = {prompt, *record.get(TEMPLATED, ())}
    return next((name for name in others if name in record and name not in shown), None)


def recognises(record: Record) -> bool:
    column = gold_column(record)
    if column is None or column in ANSWER_COLUMNS:
        return column is not None
    if column == "solution":
        gold = record[column]
        is_word = isinstance(gold, str) and gold and shape_of(gold) == "text" and is_bare_answer(gold)
        return bool(is_word or shape_of(gold) == "sql" or (shape_of(gold) == "json" and "role" not in str(gold)[:40]))
    if has_marked_reply(record) or not record.keys().isdisjoint((*REPLY_COLUMNS, "messages", "conversations")):
        return False
    if "instruction" in record and first_column(record, ("output", "response")) and column not in LABEL_COLUMNS:
        return False  # Alpaca's and Dolly's
    return column not in TOPIC_COLUMNS or "prompt" not in record or TEMPLATED in record


def parse_general(record: Record, task: Task | None = None) -> Problem:
    column = gold_column(record)
    cell = record.get(column or "")
    task = task or infer_task([cell])
    answer, target = read_gold(cell, task)
    record = without(record, column)
    prompt, turn = prompt_and_turn(record)
    reply = turn if turn and is_more_than_text(turn) else None
    solution = (turn["content"] or None) if turn and (reply or turn["content"]) else target
    content = {"answer": answer, "solution": solution, "reply": reply, "grader": task.grader, "choices": task.labels}
    return make_problem(record, prompt, "general", **content)


def parser_for(records: Iterable[Record]) -> Callable[[Record], Problem]:
    rows = iter(records)
    first = next(rows, {})
    golds = (record.get(gold_column(record) or "") for record in chain([first], rows))
    return partial(parse_general, task=infer_task(golds, gold_column(first) in (*LABEL_COLUMNS, *TOPIC_COLUMNS)))


def read_gold(cell: Any, task: Task) -> tuple[Any, str]:
    """The gold, and the text that SFT teaches for it: the cell as it was written."""
    if isinstance(cell, dict | list):
        gold = as_json(cell)
        return gold, json.dumps(gold, ensure_ascii=False)
    text = label_text(cell) if isinstance(as_json(cell), bool | float) else as_text(cell, "answer")
    if not text:
        raise UnusableRowError("no answer", "fill in the answer, or remove the row")
    if SPREADSHEET_ERROR.fullmatch(text):
        raise UnusableRowError("changed by a spreadsheet", f"the answer is the error {text}; type it again")
    if task.grader == "json" and text.startswith(("{", "[")):
        text = _as_json_text(text)
        return text, text
    if task.grader == "sql":
        return text, gold_queries(text)[0]
    if task.grader == "choice":
        return task.spellings.get(label_key(text), text), text
    return text if isinstance(cell, str) else as_json(cell), text


def _as_json_text(text: str) -> str:
    try:
        parse_json(text)
    except UnusableRowError:
        if (gold := as_structure(text)) is None:
            raise
        return json.dumps(gold, ensure_ascii=False)  # pandas printed it, and the model is to write JSON
    return text

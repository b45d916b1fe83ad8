"""The layout of any other task: a prompt, and a gold that is a label, a text, a query or any JSON value."""

import json
from typing import Any

from nudgeflow.data.layouts.cells import as_json, as_text
from nudgeflow.data.layouts.golds import Task, as_structure, label_text, labels_in
from nudgeflow.data.layouts.maths import SPREADSHEET_ERROR
from nudgeflow.data.layouts.messages import is_more_than_text
from nudgeflow.data.layouts.problems import make_problem, prompt_and_turn
from nudgeflow.data.readers.json_files import parse_json
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Problem
from nudgeflow.rewards.labels import label_key
from nudgeflow.rewards.matching import gold_queries


def parse_general(record: Record, task: Task) -> Problem:
    answer, target = read_gold(record.get("answer"), task)
    prompt, turn = prompt_and_turn(record)
    reply = turn if turn and is_more_than_text(turn) else None
    solution = (turn["content"] or None) if turn and (reply or turn["content"]) else target
    content = {"answer": answer, "solution": solution, "reply": reply, "grader": task.grader, "choices": task.labels}
    return make_problem(record, prompt, "general", **content)


def read_gold(cell: Any, task: Task) -> tuple[Any, str]:
    """The gold, and the text that SFT teaches for it: the cell as it was written, or a set of labels in order."""
    if task.grader == "labels" and cell not in (None, ""):
        labels = sorted({task.spellings.get(label_key(label), label) for label in labels_in(cell)})
        return labels, json.dumps(labels, ensure_ascii=False)
    if isinstance(cell, dict | list):
        if task.grader == "choice":
            remedy = "give one label. If rows may have several, set the source's `grader` to `labels`"
            raise UnusableRowError("several labels", remedy)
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

"""Layouts with replies to imitate, and no gold: conversations and instructions."""

import json
from contextlib import suppress
from dataclasses import replace

from nudgeflow.data.layouts.cells import as_json, as_text, without
from nudgeflow.data.layouts.general import read_gold
from nudgeflow.data.layouts.golds import Task
from nudgeflow.data.layouts.messages import history_of, is_more_than_text
from nudgeflow.data.layouts.problems import make_problem, prompt_and_reply, prompt_and_turn
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Problem


def parse_chat(record: Record) -> Problem:
    prompt, turn = prompt_and_turn(record)
    if turn is None or str(record.get("label")).lower() == "false":  # TRL's unpaired preferences
        return make_problem(record, prompt, "dialogue")
    reply = turn if is_more_than_text(turn) else None
    return make_problem(record, prompt, "dialogue", solution=turn["content"] or None, reply=reply)


def parse_alpaca(record: Record) -> Problem:
    reply = record.get("solution")
    text = json.dumps(as_json(reply), ensure_ascii=False) if isinstance(reply, dict | list) else as_text(reply, "reply")
    if not text:
        raise UnusableRowError("empty reply", "fill in the reply, or remove the row")
    prompt = prompt_and_reply(without(record, "solution"))[0]
    if (history := history_of(record)) and isinstance(prompt, str):
        prompt = [*history, {"role": "user", "content": prompt}]
    return make_problem(record, prompt, "dialogue", solution=text)


def with_gold(problem: Problem, task: Task) -> Problem:
    """Where a dataset's replies are labels, JSON or SQL, each is a gold as well."""
    if task.grader == "chrf":
        return replace(problem, grader=task.grader)
    with suppress(UnusableRowError):  # it still serves SFT
        return replace(problem, answer=read_gold(problem.solution, task)[0], grader=task.grader, choices=task.labels)
    return replace(problem, grader=task.grader, choices=task.labels)

"""Layouts with replies to imitate, and no gold: conversations and instructions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from nudgeflow.data.layouts.cells import as_text, unpack, without
from nudgeflow.data.layouts.general import read_gold
from nudgeflow.data.layouts.golds import infer_task
from nudgeflow.data.layouts.messages import is_more_than_text
from nudgeflow.data.layouts.problems import (
    make_problem,
    prompt_and_reply,
    prompt_and_turn,
    with_context,
)
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Problem

Parse = Callable[[Record], Problem]


def parse_chat(record: Record) -> Problem:
    prompt, turn = prompt_and_turn(record)
    if turn is None or str(record.get("label")).lower() == "false":  # TRL's unpaired preferences
        return make_problem(record, prompt, "dialogue")
    reply = turn if is_more_than_text(turn) else None
    return make_problem(record, prompt, "dialogue", solution=turn["content"] or None, reply=reply)


def parse_alpaca(record: Record) -> Problem:
    column = "output" if "output" in record else "response"
    reply = record.get(column)
    text = read_gold(reply, infer_task([reply]))[1] if isinstance(reply, dict | list) else as_text(reply, "reply")
    if not text:
        raise UnusableRowError("empty reply", f"fill in `{column}`, or remove the row")
    history = unpack(record.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UnusableRowError("invalid message", "give `history` as a list of [instruction, reply]")
    record = without(record, column, "history")
    prompt = prompt_and_reply(record)[0]
    if history and isinstance(prompt, str):
        texts = [*(as_text(said, "message") for pair in history for said in pair), with_context(record, prompt)]
        prompt = [{"role": ("user", "assistant")[turn % 2], "content": said} for turn, said in enumerate(texts)]
    return make_problem(record, prompt, "dialogue", solution=text)


def with_checkable_replies(parse: Parse, records: Iterable[Record]) -> Parse:
    """Where a dataset's replies are labels, JSON or SQL, each is a gold as well, and needs no judge."""
    task = infer_task(_replies(parse, records))

    def parse_with_gold(record: Record) -> Problem:
        problem = parse(record)
        with suppress(UnusableRowError):  # it still serves SFT
            answer = read_gold(problem.solution, task)[0]
            return replace(problem, answer=answer, grader=task.grader, choices=task.labels)
        return replace(problem, grader=task.grader, choices=task.labels)

    return parse if task.grader == "exact" else parse_with_gold


def _replies(parse: Parse, records: Iterable[Record]) -> Iterator[str | None]:
    for number, record in enumerate(records):
        with suppress(UnusableRowError):
            if (reply := parse(record).solution) is None and number == 0:
                return  # prompts alone
            yield reply

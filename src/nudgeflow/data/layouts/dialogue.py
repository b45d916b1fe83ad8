"""Layouts with replies to imitate, and no gold: conversations, instructions and preference pairs."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from nudgeflow.data.layouts.cells import as_text, unpack, without
from nudgeflow.data.layouts.general import read_gold
from nudgeflow.data.layouts.golds import infer_task
from nudgeflow.data.layouts.problems import (
    as_messages,
    as_turn,
    is_more_than_text,
    make_problem,
    prompt_and_reply,
    prompt_and_turn,
    with_context,
)
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Message, Problem

SPEAKER = re.compile(r"(?:\A|\n\n)(Human|Assistant):")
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


def parse_preference(record: Record) -> Problem:
    chosen, rejected = (as_messages(record.get(column)) for column in ("chosen", "rejected"))
    if chosen and rejected and len(chosen) > 1:
        return _pair_of_conversations(record, chosen, rejected)
    prompt, _ = prompt_and_reply(record)
    return _pair(record, prompt, *(_preferred(as_turn(record.get(column))) for column in ("chosen", "rejected")))


def parse_hh_rlhf(record: Record) -> Problem:
    chosen, rejected = (_turns(as_text(record.get(column), "reply")) for column in ("chosen", "rejected"))
    return _pair_of_conversations(record, chosen, rejected)


def is_transcript(record: Record) -> bool:
    return isinstance(chosen := record.get("chosen"), str) and chosen.lstrip().startswith("Human:")


def _turns(transcript: str) -> list[Message]:
    parts = SPEAKER.split(transcript)[1:]
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": text.strip()}
        for speaker, text in zip(parts[::2], parts[1::2], strict=True)
    ]


def _pair_of_conversations(record: Record, chosen: list[Message], rejected: list[Message]) -> Problem:
    if not all(turns and turns[-1]["role"] == "assistant" for turns in (chosen, rejected)):
        raise UnusableRowError("empty reply", "end both conversations with the assistant's reply")
    if chosen[:-1] != rejected[:-1]:
        raise UnusableRowError("pair differs before the last turn", "give both replies the same conversation")
    return _pair(record, _alternating(chosen[:-1]), _preferred(chosen[-1]), _preferred(rejected[-1]))


def _preferred(turn: Message | None) -> str:
    """One of a pair's replies, as text."""
    if turn and "tool_calls" in turn:
        raise UnusableRowError("tool call in a pair", "write the two replies of a preference pair as text")
    if turn and (reasoning := turn.get("reasoning_content")):
        return f"<think>\n{reasoning}\n</think>\n\n{turn['content']}"
    return turn["content"] if turn else ""


def _alternating(turns: list[Message]) -> list[Message]:
    """Many chat templates refuse two turns in a row by one speaker."""
    merged: list[Message] = []
    for turn in turns:
        if merged and merged[-1]["role"] == turn["role"] and len(turn) == len(merged[-1]) == 2:
            merged[-1] = {"role": turn["role"], "content": f"{merged[-1]['content']}\n\n{turn['content']}".strip()}
        else:
            merged.append(turn)
    return merged


def _pair(record: Record, prompt: str | list[Message], chosen: str, rejected: str) -> Problem:
    if not chosen or not rejected:
        raise UnusableRowError("empty reply", "fill in both `chosen` and `rejected`")
    if chosen == rejected:
        raise UnusableRowError("equal replies", "`chosen` and `rejected` must differ")
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":  # the reply's own first part
        opening, prompt = prompt[-1]["content"], prompt[:-1]
        chosen, rejected = f"{opening}\n\n{chosen}".strip(), f"{opening}\n\n{rejected}".strip()
    return make_problem(record, prompt, "dialogue", solution=chosen, rejected=rejected)

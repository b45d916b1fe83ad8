"""Preference pairs: one prompt, with a reply that was chosen and one that was rejected."""

import json
import re

from nudgeflow.data.layouts.cells import as_text
from nudgeflow.data.layouts.messages import as_messages, as_turn, history_of
from nudgeflow.data.layouts.problems import make_problem, prompt_and_reply
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Message, Problem

SPEAKER = re.compile(r"(?:\A|\n\n)(Human|Assistant):")


def parse_preference(record: Record) -> Problem:
    chosen, rejected = (as_messages(record.get(column)) for column in ("chosen", "rejected"))
    if chosen and rejected and max(len(chosen), len(rejected)) > 1:
        return _pair_of_conversations(record, chosen, rejected)
    prompt, _ = prompt_and_reply(record)
    if prompt and (history := history_of(record)):
        turns: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        opening = int(turns[0]["role"] == "system")
        prompt = [*turns[:opening], *history, *turns[opening:]]
    return _pair(record, prompt, as_turn(record.get("chosen")), as_turn(record.get("rejected")))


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
    return _pair(record, _alternating(chosen[:-1]), chosen[-1], rejected[-1])


def _spelt(turn: Message) -> str:
    """A reply as text, with its thinking and its calls in the tags that most chat templates use."""
    thinking = f"<think>\n{turn['reasoning_content']}\n</think>\n\n" if "reasoning_content" in turn else ""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
    return thinking + "\n".join(
        filter(None, [turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)])
    )


def _alternating(turns: list[Message]) -> list[Message]:
    """Many chat templates refuse two turns in a row by one speaker."""
    merged: list[Message] = []
    for turn in turns:
        if merged and merged[-1]["role"] == turn["role"] and len(turn) == len(merged[-1]) == 2:
            merged[-1] = {"role": turn["role"], "content": f"{merged[-1]['content']}\n\n{turn['content']}".strip()}
        else:
            merged.append(turn)
    return merged


def _pair(record: Record, prompt: str | list[Message], chosen: Message | None, rejected: Message | None) -> Problem:
    if not (chosen and _spelt(chosen) and rejected and _spelt(rejected)):
        raise UnusableRowError("empty reply", "fill in both `chosen` and `rejected`")
    if _spelt(chosen) == _spelt(rejected):
        raise UnusableRowError("equal replies", "`chosen` and `rejected` must differ")
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":  # the reply's own first part
        opening, prompt = prompt[-1]["content"], prompt[:-1]
        chosen, rejected = (
            turn | {"content": f"{opening}\n\n{turn['content']}".strip()} for turn in (chosen, rejected)
        )
    return make_problem(
        record,
        prompt,
        "dialogue",
        grader="chrf",
        solution=_spelt(chosen),
        rejected=_spelt(rejected),
        reply=chosen if "tool_calls" in chosen else None,
        rejected_reply=rejected if "tool_calls" in rejected else None,
    )

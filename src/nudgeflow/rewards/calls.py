"""Compares the tool calls in a response with those of the reference, by name and arguments."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from nudgeflow.config.rewards import GraderOptions
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.json_grader import best_pairing, json_values, parsed, share_right
from nudgeflow.rewards.matching import SHOWN

Call = dict[str, Any]  # `name` and `arguments`


def find_calls(reply: str) -> list[Call]:
    """Those that are written as JSON, between any tags or none."""
    values = json_values(reply)
    return list(_calls(item for value in values for item in (value if isinstance(value, list) else [value])))


def _calls(values: Iterable[Any]) -> Iterator[Call]:
    for value in values:
        call = value.get("function", value) if isinstance(value, dict) else None
        if isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments", call.get("parameters"))
            arguments = parsed(arguments) if isinstance(arguments, str) else arguments  # as OpenAI's API has them
            if isinstance(arguments, dict):
                yield {"name": call["name"], "arguments": arguments}


def with_calls(text: str, calls: Iterable[Any]) -> str:
    """The text, then the calls in a form that `find_calls` reads."""
    written = (f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in _calls(calls))
    return "\n".join(filter(None, [text, *written]))


def grade_calls(expected: list[Call], given: list[Call]) -> Grade:
    """Calls count equally, in any order. The right tool earns half of a call's share, and its arguments the rest."""
    options = GraderOptions()

    def share(gold: Call, call: Call) -> float:
        return (1 + share_right(gold["arguments"], call["arguments"], options)) / 2 * (gold["name"] == call["name"])

    reward = best_pairing(expected, given, share) / max(len(expected), len(given))
    detail = ", ".join(call["name"] for call in given)[:SHOWN] or "it calls no tool"
    return Grade("correct" if reward == 1 else "wrong", reward, detail)

"""Turns cells into text and conversations, whatever type the file gave them."""

import ast
import datetime
import json
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from nudgeflow.data.identity import problem_id
from nudgeflow.data.readers.json_files import parse_json
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Kind, Message, Problem

PROMPT_COLUMNS = ("prompt", "problem", "question", "messages", "conversations", "instruction", "query", "text")
ANSWER_COLUMNS = ("answer", "final_answer", "expected_answer", "ground_truth", "gold")
REPLY_COLUMNS = ("solution", "completion")
CONTENT_COLUMNS = frozenset(
    (*PROMPT_COLUMNS, *ANSWER_COLUMNS, *REPLY_COLUMNS, "system", "chosen", "rejected", "response", "reward_model")
) | {"tests", "test", "test_list", "code", "solutions", "canonical_solution", "starter_code", "input_output"}
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
MAX_PROMPT_CHARACTERS = 1_000_000
MAX_META_CHARACTERS = 80
MAX_META_COLUMNS = 16


def first_cell(record: Record, columns: Sequence[str]) -> Any:
    for column in columns:
        if (value := record.get(column)) is not None and value != "":
            return value
    return None


def as_text(value: Any, role: str) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip().strip("\0")  # fixed-width exports pad with NUL
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes a missing cell as NaN
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")
    if isinstance(value, int | Decimal):
        return str(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        remedy = f"a spreadsheet turned the {role} into {value}; format the column as Text and type it again"
        raise UnusableRowError("changed by a spreadsheet", remedy)
    raise UnusableRowError(f"{role} is not text", f"give the {role} as text, not as a {type(value).__name__}")


def unpack(value: Any) -> Any:
    """A list or object that was stored as text: as JSON, or as pandas prints it into a CSV cell."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", '"')):
        return value
    try:
        return unpack(parse_json(value))
    except UnusableRowError as fault:
        if fault.reason != "invalid JSON" or len(value) > MAX_PROMPT_CHARACTERS:
            raise
        return _printed_literal(value, fault)


def _printed_literal(text: str, fault: UnusableRowError) -> Any:
    try:
        return parse_json(json.dumps(ast.literal_eval(text.strip())))  # parses literals; runs nothing
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise fault from None


def as_messages(value: Any) -> list[Message] | None:
    """The conversation in a cell, or None for plain text."""
    if isinstance(value, str) and value.startswith("[") and any(key in value[:200] for key in _MESSAGE_KEYS):
        value = unpack(value)
    return [_message(entry) for entry in value] if isinstance(value, list) else None


_MESSAGE_KEYS = tuple(f"{{{quote}{key}{quote}:" for key in ("role", "content", "from") for quote in "'\"")


def _message(entry: Any) -> Message:
    role = ROLES.get(str(entry.get("role", entry.get("from"))).lower()) if isinstance(entry, dict) else None
    if role is None:
        raise UnusableRowError("invalid message", "give each message a content and a role: system, user or assistant")
    content = entry.get("content", entry.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "\n".join(as_text(part.get("text"), "message") for part in content)
    return {"role": role, "content": as_text(content, "message")}


def prompt_and_reply(record: Record) -> tuple[str | list[Message], str]:
    """The prompt, and the reply to imitate: a column of its own, or the conversation's last turn."""
    cell = first_cell(record, PROMPT_COLUMNS)
    reply = as_reply(first_cell(record, REPLY_COLUMNS))
    messages = as_messages(cell)
    if messages is None:
        return as_text(cell, "prompt"), reply
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-1], reply or messages[-1]["content"]
    return messages, reply


def as_reply(cell: Any) -> str:
    if isinstance(cell, list) and cell and isinstance(cell[0], str):
        cell = cell[0]
    messages = as_messages(cell)
    if messages is None:
        return as_text(cell, "solution")
    return messages[-1]["content"] if messages else ""


def make_problem(record: Record, prompt: str | list[Message], kind: Kind, **content: Any) -> Problem:
    messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not any(message["content"] for message in messages if message["role"] == "user"):
        raise UnusableRowError("no prompt", "fill in the prompt, or remove the row")
    if sum(len(message["content"]) for message in messages) > MAX_PROMPT_CHARACTERS:
        raise UnusableRowError("prompt too long", f"shorten it to under {MAX_PROMPT_CHARACTERS:,} characters")
    if messages[0]["role"] != "system" and (system := as_text(record.get("system"), "system prompt")):
        messages = [{"role": "system", "content": system}, *messages]
    prompt = messages[0]["content"] if len(messages) == 1 else messages
    return Problem(problem_id(prompt), prompt, kind, meta=_short_columns(record), **content)


def _short_columns(record: Record) -> dict[str, str]:
    meta: dict[str, str] = {}
    for column, value in record.items():
        if column not in CONTENT_COLUMNS and isinstance(value, str | int | float) and not column.startswith("_"):
            text = as_text(value, column)
            if 0 < len(text) <= MAX_META_CHARACTERS and "\n" not in text and len(meta) < MAX_META_COLUMNS:
                meta[column] = text
    return meta

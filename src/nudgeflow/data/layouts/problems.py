"""Makes a problem of a row: its prompt or conversation, the reply to imitate, its tools and its other columns."""

from typing import Any, cast

from nudgeflow.config.model import cell_text
from nudgeflow.data.identity import problem_id
from nudgeflow.data.layouts.cells import (
    ANSWER_COLUMNS,
    CONTENT_COLUMNS,
    MAX_PROMPT_CHARACTERS,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    as_json,
    as_text,
    first_cell,
    first_column,
)
from nudgeflow.data.layouts.messages import as_messages, as_turn, tools_of
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Kind, Message, Problem

# These columns are appended to the question, in this order.
CONTEXT_COLUMNS = (
    *("input", "hypothesis", "context", "passage", "paragraph", "story", "article", "document", "table", "schema"),
    *("body", "instructions"),
)
READ_COLUMNS = frozenset({*ANSWER_COLUMNS, *REPLY_COLUMNS, "system", "chosen", "rejected", "response", "reward_model"})
TEMPLATED = "_templated"  # holds the columns that a template put in the prompt. Such a prompt gets no context added
MIN_REPEATED_WORDS = 3  # fewer may stand in the question by chance
MAX_META_CHARACTERS = 80
MAX_META_COLUMNS = 16


def make_problem(record: Record, prompt: str | list[Message], kind: Kind, **content: Any) -> Problem:
    if isinstance(prompt, str) and prompt and kind != "code":
        prompt = with_context(record, prompt)
    messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not any(message["content"] for message in messages if message["role"] == "user"):
        raise UnusableRowError("no prompt", "fill in the prompt, or remove the row")
    if sum(len(message["content"]) for message in messages) > MAX_PROMPT_CHARACTERS:
        raise UnusableRowError("prompt too long", f"shorten it to under {MAX_PROMPT_CHARACTERS:,} characters")
    if messages[0]["role"] != "system" and (system := as_text(record.get("system"), "system prompt")):
        messages = [{"role": "system", "content": system}, *messages]
    prompt = messages[0]["content"] if len(messages) == 1 and "name" not in messages[0] else messages
    tools = tools_of(record)
    read = {*(CONTENT_COLUMNS if kind == "code" else READ_COLUMNS), first_column(record, PROMPT_COLUMNS), TEMPLATED}
    read |= {"tools", "functions"} if tools else set()
    columns = {column: as_json(cell) for column, cell in record.items() if column not in read}
    return Problem(
        problem_id(prompt), prompt, kind, meta=_short_columns(record), columns=columns, tools=tools, **content
    )


def with_context(record: Record, question: str) -> str:
    for column in () if TEMPLATED in record else CONTEXT_COLUMNS:
        text = cell_text(as_json(record[column])) if column in record else ""
        is_there = text in question and len(text.split()) >= MIN_REPEATED_WORDS
        if text not in ("", "[]", "{}", "<noinput>") and not is_there:
            question += "\n\n" + (text if column == "input" else f"{column.capitalize()}: {text}")
    return question


def _short_columns(record: Record) -> dict[str, str]:
    meta: dict[str, str] = {}
    for column, value in record.items():
        if column not in CONTENT_COLUMNS and isinstance(value, str | int | float) and not column.startswith("_"):
            text = as_text(value, column)
            if 0 < len(text) <= MAX_META_CHARACTERS and "\n" not in text and len(meta) < MAX_META_COLUMNS:
                meta[column] = text
    return meta


def prompt_and_turn(record: Record) -> tuple[str | list[Message], Message | None]:
    """The prompt, and the turn to imitate: a column of its own, or the conversation's last."""
    cell, reply = first_cell(record, PROMPT_COLUMNS), as_turn(first_cell(record, REPLY_COLUMNS))
    messages = as_messages(cell)
    if messages is None:
        return as_text(cell, "prompt"), reply
    if not messages or messages[-1]["role"] != "assistant":
        if reply or (messages and messages[-1]["role"] == "tool"):  # a reply of its own makes all the rest its prompt
            messages = _weighted(messages, 0 if reply else 1)
        return messages, reply
    *earlier, last = messages
    if not reply and last.get("weight") == 0:
        return _weighted(earlier, 1), None
    return earlier, reply or last


def prompt_and_reply(record: Record) -> tuple[str | list[Message], str]:
    prompt, turn = prompt_and_turn(record)
    return prompt, turn["content"] if turn else ""


def _weighted(messages: list[Message], weight: int) -> list[Message]:
    return [
        cast(Message, {"weight": weight} | dict(each)) if each["role"] == "assistant" else each for each in messages
    ]

"""Makes a problem of a row: its prompt or conversation, the reply to imitate, its tools and its other columns.

Here, and in every layout, a row's cells stand under the names of their roles.
"""

from typing import Any, cast

from nudgeflow.data.identity import problem_id
from nudgeflow.data.layouts.cells import MAX_PROMPT_CHARACTERS, as_json, as_text
from nudgeflow.data.layouts.messages import as_messages, as_turn, tools_of
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Kind, Message, Problem

# No column plays one of these roles unless the settings say so, whatever it is called.
ROLES = frozenset({"prompt", "system", "history", "tools", "answer", "solution", "choices"})
NAMESAKES = "_namesakes"  # holds the columns that have the name of one of those roles, and do not play it
READ_CELLS = ROLES | {"chosen", "rejected", "reward_model", NAMESAKES}
CODE_CELLS = {"tests", "test", "test_list", "code", "solutions", "canonical_solution", "starter_code", "input_output"}
MAX_META_CHARACTERS = 80
MAX_META_COLUMNS = 16


def make_problem(record: Record, prompt: str | list[Message], kind: Kind, **content: Any) -> Problem:
    messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not any(message["content"] for message in messages if message["role"] == "user"):
        raise UnusableRowError("no prompt", "fill in the prompt, or remove the row")
    if sum(len(message["content"]) for message in messages) > MAX_PROMPT_CHARACTERS:
        raise UnusableRowError("prompt too long", f"shorten it to under {MAX_PROMPT_CHARACTERS:,} characters")
    if messages[0]["role"] != "system" and (system := as_text(record.get("system"), "system prompt")):
        messages = [{"role": "system", "content": system}, *messages]
    prompt = messages[0]["content"] if len(messages) == 1 and "name" not in messages[0] else messages
    read = READ_CELLS | CODE_CELLS if kind == "code" else READ_CELLS
    others = {column: cell for column, cell in record.items() if column not in read} | record.get(NAMESAKES, {})
    columns = {column: as_json(cell) for column, cell in others.items()}
    tools = tools_of(record) if "tools" in record else []
    return Problem(problem_id(prompt), prompt, kind, meta=_short(others), columns=columns, tools=tools, **content)


def _short(columns: Record) -> dict[str, str]:
    meta: dict[str, str] = {}
    for column, value in columns.items():
        if isinstance(value, str | int | float) and not column.startswith("_"):
            text = as_text(value, column)
            if 0 < len(text) <= MAX_META_CHARACTERS and "\n" not in text and len(meta) < MAX_META_COLUMNS:
                meta[column] = text
    return meta


def prompt_and_turn(record: Record) -> tuple[str | list[Message], Message | None]:
    """The prompt, and the turn to imitate: a column of its own, or the conversation's last."""
    cell, reply = record.get("prompt"), as_turn(record.get("solution"))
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

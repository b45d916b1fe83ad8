"""Makes a problem of a row: its prompt or conversation, the reply to imitate, its tools and its other columns."""

import json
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
    unpack,
)
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Kind, Message, Problem

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MESSAGE_KEYS = tuple(f"{{{quote}{key}{quote}:" for key in ("role", "content", "from") for quote in "'\"")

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


def as_messages(value: Any) -> list[Message] | None:
    """The conversation in a cell, or None for plain text."""
    if isinstance(value, str) and value.startswith("[") and any(key in value[:200] for key in _MESSAGE_KEYS):
        value = unpack(value)
    if isinstance(value, dict) and ("role" in value or "from" in value):
        value = [value]
    return [_message(entry) for entry in value] if isinstance(value, list) else None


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


def as_turn(cell: Any) -> Message | None:
    if isinstance(cell, list) and cell and isinstance(cell[0], str):
        cell = cell[0]
    if (messages := as_messages(cell)) is None:
        return {"role": "assistant", "content": text} if (text := as_text(cell, "solution")) else None
    return messages[-1] if messages else None


def is_more_than_text(turn: Message) -> bool:
    return "tool_calls" in turn or "reasoning_content" in turn


def tools_of(record: Record) -> list[dict[str, Any]]:
    """In OpenAI's shape. A column of that name which describes no functions is a column like any other."""
    cell = first_cell(record, ("tools", "functions"))
    tools = as_json(unpack(cell)) if isinstance(cell, str) and "name" in cell else as_json(cell)
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) and tool for tool in tools):
        return []
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _weighted(messages: list[Message], weight: int) -> list[Message]:
    return [
        cast(Message, {"weight": weight} | dict(each)) if each["role"] == "assistant" else each for each in messages
    ]


def _message(entry: Any) -> Message:
    speaker = str(entry.get("role") or entry.get("from")).lower() if isinstance(entry, dict) else ""
    if speaker not in ROLES:
        remedy = "give each message a content and a role: system, user, assistant or tool"
        raise UnusableRowError("invalid message", remedy)
    content, calls = (
        first_cell(entry, ("content", "value", "refusal")),
        first_cell(entry, ("tool_calls", "function_call")),
    )
    if speaker == "function_call":
        content, calls = None, content
    if entry.get("audio"):
        raise _not_text("audio")
    text, reasoning = _content(content, is_result=ROLES[speaker] == "tool")
    message: Message = {"role": ROLES[speaker], "content": text}
    if reasoning := reasoning or as_text(first_cell(entry, REASONING_KEYS), "reasoning"):
        message["reasoning_content"] = reasoning
    if calls := unpack(calls):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if name := as_text(entry.get("name"), "name"):
        message["name"] = name
    if call_id := as_text(entry.get("tool_call_id"), "tool_call_id"):
        message["tool_call_id"] = call_id
    if (weight := entry.get("weight")) is not None and message["role"] == "assistant":
        if weight not in (0, 1, "0", "1"):
            raise UnusableRowError("invalid weight", f"give a turn the `weight` 0 or 1, not {weight!r}")
        message["weight"] = int(weight)
    return message


def _content(content: Any, is_result: bool) -> tuple[str, str]:
    """A message's text, and the reasoning among its parts."""
    in_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if is_result and isinstance(content, dict | list) and not (in_parts and all("text" in part for part in content)):
        return json.dumps(as_json(content), ensure_ascii=False), ""
    if not in_parts:
        return as_text(content, "message"), ""
    if other := next((part["type"] for part in content if part["type"] not in TEXT_PARTS + REASONING_KEYS), None):
        raise _not_text(str(other))
    texts = [(part["type"], as_text(first_cell(part, ("text", part["type"])), "message")) for part in content]
    said, thought = ("\n".join(text for kind, text in texts if kind in kinds) for kinds in (TEXT_PARTS, REASONING_KEYS))
    return said, thought


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableRowError("invalid tool call", "give each call the `name` of its function, and its `arguments`")
    arguments = as_json(unpack(first_cell(function, ("arguments", "parameters"))) or {})
    if not isinstance(arguments, dict):
        raise UnusableRowError("invalid tool call", f"give the `arguments` of {function['name']} as a JSON object")
    identified = {"id": str(call["id"])} if call.get("id") else {}
    return identified | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _not_text(kind: str) -> UnusableRowError:
    return UnusableRowError("message is not text", f"only text is trained on; remove the part of type {kind[:40]!r}")

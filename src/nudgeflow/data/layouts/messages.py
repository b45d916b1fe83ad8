"""Reads a conversation, a turn or a list of tools from a cell, in any of the shapes that chat datasets have."""

import json
from typing import Any

from nudgeflow.data.layouts.cells import as_json, as_text, first_cell, unpack
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Message

CALLERS = ("function_call", "tool_call")  # roles whose content is a call
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", *CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MESSAGE_KEYS = tuple(f"{{{quote}{key}{quote}:" for key in ("role", "content", "from") for quote in "'\"")


def as_messages(value: Any) -> list[Message] | None:
    """The conversation in a cell, or None for plain text."""
    if isinstance(value, str) and value.startswith("[") and any(key in value[:200] for key in _MESSAGE_KEYS):
        value = unpack(value)
    if isinstance(value, dict) and ("role" in value or "from" in value):
        value = [value]
    if not isinstance(value, list):
        return None
    messages: list[Message] = []
    for entry in value:
        message = _message(entry)
        if _speaker(entry) in CALLERS and messages and messages[-1]["role"] == "assistant":  # one turn, in parts
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), *message.get("tool_calls", [])]
        else:
            messages.append(message)
    return messages


def history_of(record: Record) -> list[Message]:
    """The earlier turns, which LLaMA-Factory gives as pairs of texts."""
    history = unpack(record.get("history")) or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
        return [{"role": role, "content": as_text(said, "message")} for role, said in turns]
    if (messages := as_messages(history)) is None:
        raise UnusableRowError("invalid message", "give `history` as a list of [instruction, reply]")
    return messages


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


def _speaker(entry: Any) -> str:
    return str(entry.get("role") or entry.get("from")).lower() if isinstance(entry, dict) else ""


def _message(entry: Any) -> Message:
    speaker = _speaker(entry)
    if speaker not in ROLES:
        remedy = "give each message a content and a role: system, user, assistant or tool"
        raise UnusableRowError("invalid message", remedy)
    content, calls = (
        first_cell(entry, ("content", "value", "refusal")),
        first_cell(entry, ("tool_calls", "function_call")),
    )
    if speaker in CALLERS:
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
    weight = 0 if entry.get("loss") is False else entry.get("weight")  # `loss` is ms-swift's
    if weight is not None and message["role"] == "assistant":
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
    texts = [
        (part["type"], as_text(first_cell(part, ("text", "value", "content", part["type"])), "message"))
        for part in content
    ]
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

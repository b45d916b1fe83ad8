"""Logs of a chat API: a request and its response, in one row."""

from typing import Any, TypeGuard

from nudgeflow.data.readers.json_files import parse_cell
from nudgeflow.data.records import UNANSWERED, Record, UnusableRowError

ENVELOPES = (
    ("request", "response"),
    ("request_body", "response_body"),
    ("body", "response"),  # a batch file
    ("input", "output"),
    ("inputs", "outputs"),
    ("messages", "response"),
)
BOOKKEEPING = ("custom_id", "method", "url", "error")
PAIR_COLUMNS = {"preferred_output": "chosen", "non_preferred_output": "rejected"}  # OpenAI's preference files
UNFINISHED = ("length", "content_filter", "max_tokens", "incomplete", "failed")


def from_log(record: Record) -> list[Record] | None:
    for asked, answered in ENVELOPES:
        if asked in record and (request := _request(cell := parse_cell(record[asked]))):
            response = parse_cell(record.get(answered))
            if isinstance(cell, list) and not _is_response(response):
                continue  # a plain conversation, beside a gold of any kind
            others = {key: cell for key, cell in record.items() if key not in (asked, answered)}
            flat = {f"_{key}" if key in BOOKKEEPING else PAIR_COLUMNS.get(key, key): others[key] for key in others}
            if answered in record:
                request["messages"] = [*request["messages"], *_reply(response or {"error": True})]
            return [flat | request]
    return None


def is_batch_output(record: Record) -> bool:
    return record.keys() == {"id", "custom_id", "response", "error"}


def _request(request: Any) -> Record | None:
    """Its `messages`, and any `tools`."""
    if _is_turns(request):
        return {"messages": _messages(request)}
    if not isinstance(request, dict):
        return None
    if isinstance(request.get("body"), dict):
        return _request(request["body"])
    turns = request.get("messages") or (request.get("input") if "model" in request else None)
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) and "model" in request else turns
    if not _is_turns(turns):
        return None
    system = request.get("instructions") or request.get("system")
    messages = [{"role": "system", "content": system}] if system else []
    tools = request.get("tools") or request.get("functions")
    return {"messages": messages + _messages(turns)} | ({"tools": tools} if tools else {})


def _is_turns(value: Any) -> TypeGuard[list[Record]]:
    is_objects = isinstance(value, list) and all(isinstance(each, dict) for each in value)
    return is_objects and any("role" in each or each.get("type") == "function_call" for each in value)


def _is_response(value: Any) -> bool:
    match value:
        case {"role": "assistant"} | {"choices": [{"message": _}, *_]} | {"object": "response"} | {"error": dict()}:
            return True
    return _is_turns(value)


def _reply(response: Any) -> list[Record]:
    """The assistant's turns."""
    if not isinstance(response, dict):
        return _messages(response) if _is_turns(response) else [{"role": "assistant", "content": response}]
    if response.get("error") or response.get("status_code") not in (None, 200):
        raise UnusableRowError(UNANSWERED, "the request failed")
    if any(response.get(key) in UNFINISHED for key in ("finish_reason", "stop_reason", "status")):
        raise UnusableRowError(UNANSWERED, "the reply was cut off")
    match response:
        case {"role": _}:
            return [response]
        case {"choices": [inner, *_]} | {"body": inner} | {"message": inner} | {"output": inner} if inner:
            return _reply(inner)
    raise UnusableRowError("invalid response", "log the API's whole response, or the assistant's message")


def _messages(items: list[Record]) -> list[Record]:
    """The Responses API lists calls and their results as items without a role. Its reasoning is only a summary."""
    messages: list[Record] = []
    for item in items:
        if item.get("type") == "function_call":
            messages.append({"role": "tool_call", "content": item | {"id": item.get("call_id")}})
        elif item.get("type") == "function_call_output":
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        elif item.get("type") != "reasoning":
            messages.append(item)
    return messages

"""Finds how a chat template wants tools, calls and their results, and refuses one that would drop them."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from nudgeflow.problem import Message
from nudgeflow.system.errors import InputError

Tools = list[dict[str, Any]]
Render = Callable[[list[Any], Tools], str]  # raises InputError where the template fails

QUESTION = {"role": "user", "content": "?"}
_ARGUMENTS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "Zq7tool", "description": "A tool.", "parameters": _ARGUMENTS}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "Zq7call", "arguments": {"key": "Zq7value"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "content": "Zq7result", "name": "Zq7call", "tool_call_id": "123456789"}


class ToolTurns:
    def __init__(self, render: Render, model_name: str) -> None:
        self._render, self._model_name = render, model_name

    def fitted(self, messages: list[Message], tools: Tools) -> list[Any]:
        """The messages in the form that the template reads."""
        if tools and not self._shows_tools:
            raise self._dropped("the `tools`", messages)
        if not any("tool_calls" in each or each["role"] == "tool" for each in messages):
            return messages
        if self._call_form is None:
            raise self._dropped("the tool calls", messages)
        if any(each["role"] == "tool" for each in messages) and not self._shows_results:
            raise self._dropped("the results of tools", messages)
        return [self._call_form(each) for each in messages]

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows("Zq7tool", [QUESTION])

    @cached_property
    def _call_form(self) -> Callable[[Any], Any] | None:
        forms = (dict, _arguments_as_text, lambda turn: _arguments_as_text(turn, empty=None))
        return next((form for form in forms if self._shows("Zq7value", [QUESTION, form(CALLING)])), None)

    @cached_property
    def _shows_results(self) -> bool:
        assert self._call_form
        return self._shows("Zq7result", [QUESTION, self._call_form(CALLING), RESULT])

    def _shows(self, text: str, messages: list[Any]) -> bool:
        with suppress(InputError):
            return text in self._render(messages, TOOLS)
        return False

    def _dropped(self, what: str, messages: list[Message]) -> InputError:
        row = next((each["content"] for each in messages if each["role"] == "user"), "")
        return InputError(
            f"The chat template of {self._model_name} leaves out {what} of the row {row[:60]!r}. "
            "Use a model that calls tools, or set model.chat_template to a template that writes them."
        )


def _arguments_as_text(turn: Any, empty: str | None = "") -> Any:
    """As OpenAI's API has them. Some templates also look for calls only where the content is None."""
    if "tool_calls" not in turn:
        return turn
    functions = [call["function"] for call in turn["tool_calls"]]
    spelt = [each | {"arguments": json.dumps(each["arguments"], ensure_ascii=False)} for each in functions]
    calls = [call | {"function": function} for call, function in zip(turn["tool_calls"], spelt, strict=True)]
    return turn | {"tool_calls": calls, "content": turn["content"] or empty}

"""Reads the tool calls in a model's response, and finds the ids that carry the tools' results back to it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.loading import load_config
from nudgeflow.models.source import BUILTIN
from nudgeflow.models.targets import target
from nudgeflow.models.templates import CALLING, QUESTION, RESULT, TOOLS, Tools, any_of, break_up
from nudgeflow.problem import Message

_PROBE: list[Any] = [QUESTION, CALLING, RESULT]


class ToolCalls:
    """Making one checks that a call which the chat template writes is read back."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        [prompt] = chat.prompts([_PROBE[:1]], [TOOLS])
        config = None if chat.source.name in BUILTIN else load_config(chat.source)
        call = target(chat, _PROBE[:1], prompt, _PROBE[1], TOOLS)
        for template in filter(None, [_known_template(chat, config), _json_template(chat)]):
            self.template = template
            with suppress(ValueError):
                if [each["function"] for each in self.read(prompt, call).get("tool_calls", ())] == [
                    _PROBE[1]["tool_calls"][0]["function"]
                ]:
                    break
        else:
            raise InputError(
                f"The tool calls of {chat.name} cannot be read. Give its tokenizer a `response_template`, or set "
                "model.chat_template to one that writes each call as JSON between two tags."
            )
        thought: Any = _PROBE[1] | {"reasoning_content": "Zq7thought"}
        self.keeps_prefixes = self._after(_PROBE[:1], thought, _PROBE[2:], TOOLS) is not None
        self._added = any_of(text for text in chat.tokenizer.get_added_vocab() if re.fullmatch(r"[<\[].+[>\]]", text))

    def read(self, prompt: Sequence[int], response: Sequence[int]) -> Message:
        """The turn that these tokens spell. A call that is malformed raises ValueError."""
        decode = self.chat.tokenizer.decode  # with the special tokens, as a call's tags may be among them
        try:
            turn = self.chat.tokenizer.parse_response(
                decode(list(response)), self.template, prefix=decode(list(prompt[-64:]))
            )
            calls = [_call(each["function"], place) for place, each in enumerate(turn.get("tool_calls") or ())]
        except (AttributeError, KeyError, RecursionError, TypeError) as error:
            raise ValueError(f"it needs a name and arguments ({error})") from error
        message: Any = {"role": "assistant", "content": turn.get("content") or ""}
        thought = turn.get("reasoning_content") or turn.get("thinking")
        return message | ({"tool_calls": calls} if calls else {}) | ({"reasoning_content": thought} if thought else {})

    def as_text(self, output: str) -> str:
        """So that nothing in a tool's output becomes a special token or a tag."""
        return break_up(output, self._added)

    def results(self, turn: Message, results: list[Message], tools: Tools) -> Tokens | None:
        """The ids to append after a turn that called. None if the template rewrites earlier turns."""
        calling: Any = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
        return self._after(_PROBE[:1], calling, results, tools) if self.keeps_prefixes else None

    def _after(self, history: list[Message], turn: Message, results: list[Message], tools: Tools) -> Tokens | None:
        prompt, whole = self.chat.prompts([history, [*history, turn, *results]], [tools, tools])
        before = prompt + target(self.chat, history, prompt, turn, tools)
        return whole[len(before) :] if whole[: len(before)] == before else None


tool_calls_of = lru_cache(maxsize=8)(ToolCalls)


def declare_calls(chat: Chat) -> None:
    """Store with the tokenizer how its calls are read, so that a server returns them as calls."""
    if chat.thinks and "tool_calls" in chat.tokenizer.chat_template:
        with suppress(InputError):
            chat.tokenizer.response_template = tool_calls_of(chat).template


def _call(function: Any, place: int) -> dict[str, Any]:
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("its name must be text, and its arguments an object")
    return {"id": f"{123456789 + place}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _known_template(chat: Chat, config: Any) -> dict[str, Any] | None:
    """The tokenizer's own, or the one that transformers' server has for the model's family."""
    if (own := getattr(chat.tokenizer, "response_template", None)) or config is None:
        return own
    with suppress(ImportError):  # older versions have none
        from transformers.cli.serving.utils import get_response_template

        return get_response_template(chat.tokenizer, config)
    return None


def _json_template(chat: Chat) -> dict[str, Any] | None:
    """For a chat template that writes a call as a JSON object between two tags."""
    [prompt] = chat.prompts([_PROBE[:1]], [TOOLS])
    call = chat.tokenizer.decode(list(target(chat, _PROBE[:1], prompt, _PROBE[1], TOOLS)[:-1]))
    if not (found := re.fullmatch(r"\s*(\S+?)\s*\{.*\}\s*(\S+)\s*", call, re.DOTALL)):
        return None
    opening = chat.render(_PROBE[:1], add_generation_prompt=True).removeprefix(chat.render(_PROBE[:1]))
    ends = "|".join(re.escape(chat.tokenizer.decode([stop])) for stop in sorted(chat.stop_ids))
    calls = {"open_pattern": rf"\s*{re.escape(found[1])}", "close": found[2], "repeats": True, "content": "json"}
    fields = {
        "tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close_pattern": rf"\s*(?:{ends})", "content": "text"},
    }
    return {"defaults": {"role": "assistant"}, "start_anchor": opening, "fields": fields}

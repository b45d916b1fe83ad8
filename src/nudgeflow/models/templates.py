"""Chat templates: their control tokens, how they take tools, and how our prompts are written into them."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import jinja2

from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.problem import Message

START, END = "{# nudgeflow prompt #}", "{# end of nudgeflow prompt #}"
# A message that has the opening and the closing already is left alone, so a client may send either form.
REWRITE_MESSAGES = """\
{%- set nudgeflow = namespace(messages=[], system=SYSTEM, opening=OPENING, closing=CLOSING) -%}
{%- if nudgeflow.system and messages[0]['role'] not in ['system', 'developer'] -%}
{%- set nudgeflow.messages = [{'role': 'system', 'content': nudgeflow.system}] -%}
{%- endif -%}
{%- for message in messages -%}
{%- if message['role'] == 'user' -%}
{%- set text = message['content'] if message['content'] is string else message['content'] | join('\\n', 'text') -%}
{%- if not (text.startswith(nudgeflow.opening) and text.endswith(nudgeflow.closing)) -%}
{%- set message = dict(message, content=nudgeflow.opening ~ text ~ nudgeflow.closing) -%}
{%- endif -%}
{%- endif -%}
{%- set nudgeflow.messages = nudgeflow.messages + [message] -%}
{%- endfor -%}
{%- set messages = nudgeflow.messages -%}"""

# What opens and closes the thinking, in the chat templates in wide use.
THINKING_TAGS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|channel|>final"),
)
_MARKER_SHAPE = re.compile(r"\s*[^\w\s].*\w.*[^\w\s]\s*")  # `<User>` or `[INST]`, but no word or run of spaces
_PART_OF_A_REPLY = re.compile("think|answer", re.IGNORECASE)  # prompts ask for these tags, and solutions hold them

Tools = list[dict[str, Any]]
Render = Callable[[list[Any], Tools], str]  # raises InputError where the template fails

# A conversation for probing a template. Its odd words can be searched for in what the template writes.
QUESTION = {"role": "user", "content": "?"}
_ARGUMENTS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "Zq7tool", "description": "A tool.", "parameters": _ARGUMENTS}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "Zq7call", "arguments": {"key": "Zq7value"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "content": "Zq7result", "name": "Zq7call", "tool_call_id": "123456789"}


def with_prompt(chat_template: str, model: ModelSettings) -> str:
    """Writes the prompt template and the system prompt into a chat template, so that every server applies them.

    They replace any that were written into it before. If the settings give neither, those stay.
    """
    if model.prompt is None and model.system_prompt is None:
        return chat_template
    values = {
        "SYSTEM": model.system_prompt or "",
        "OPENING": model.prompt.opening if model.prompt else "",
        "CLOSING": model.prompt.closing if model.prompt else "",
    }
    rewrite = re.sub("|".join(values), lambda name: _literal(values[name[0]]), REWRITE_MESSAGES)
    return START + rewrite + END + without_prompt(chat_template)


def without_prompt(chat_template: str) -> str:
    before, _, rest = chat_template.partition(START)
    return before + rest.partition(END)[2]


def _literal(text: str) -> str:
    """A Jinja string. No text in it can pass for the end marker."""
    return json.dumps(text, ensure_ascii=False).replace("#}", "\\u0023}")


def role_markers(tokenizer: Any) -> list[str]:
    """The added tokens that the template writes around turns, but that are not flagged as special."""
    written = ""
    for roles in (["user"], ["user", "assistant", "user"], ["system", "user"]) if tokenizer.chat_template else ():
        with suppress(jinja2.TemplateError):  # not every template takes every role
            probe = [{"role": role, "content": "0"} for role in roles]
            written += tokenizer.apply_chat_template(probe, tokenize=False, add_generation_prompt=True)
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.special]
    found = {text for text in added if text in written and _MARKER_SHAPE.fullmatch(text)}
    declared = getattr(tokenizer, "chat_control_tokens", None) or ()
    return sorted({text for text in found if not _PART_OF_A_REPLY.search(text)}.union(declared))


def control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """The tokens that structure a chat. Only a template may write them, and users' text may not."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return any_of([*special, *role_markers(tokenizer)])


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def break_up(text: str, tokens: re.Pattern[str]) -> str:
    """The text with a space inside each of the tokens, so that no tokenizer of any kind reads one."""
    return re.sub(f"(?={tokens.pattern}).", r"\g<0> ", text, flags=re.DOTALL)


class ToolTurns:
    """Finds how a chat template wants tools, calls and their results, and refuses one that would drop them."""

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
        forms = (dict, arguments_as_text, lambda turn: arguments_as_text(turn, empty=None))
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


def arguments_as_text(turn: Any, empty: str | None = "") -> Any:
    """As OpenAI's API has them. Some templates also look for calls only where the content is None."""
    if "tool_calls" not in turn:
        return turn
    functions = [call["function"] for call in turn["tool_calls"]]
    spelt = [each | {"arguments": json.dumps(each["arguments"], ensure_ascii=False)} for each in functions]
    calls = [call | {"function": function} for call, function in zip(turn["tool_calls"], spelt, strict=True)]
    return turn | {"tool_calls": calls, "content": turn["content"] or empty}

"""The one owner of chat tokens: how prompts and responses become ids, and where a response ends."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jinja2
from transformers import GenerationConfig

from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.loading import load_config, load_tokenizer, under_adapters
from nudgeflow.models.merging import tokens_needed
from nudgeflow.models.source import BUILTIN
from nudgeflow.models.templates import (
    THINKING_TAGS,
    Tools,
    ToolTurns,
    any_of,
    control_tokens,
    role_markers,
    with_prompt,
    without_prompt,
)
from nudgeflow.problem import Message, Problem

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' }}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)

Tokens = tuple[int, ...]


class Chat:
    thinks = True  # a response may hold thinking

    def __init__(self, model: ModelSettings, *, as_served: bool = False, for_task: bool = True) -> None:
        """`as_served` accepts a template that drops the user's message, so that such a champion can still be scored.

        Without `for_task`, as for a judge, the model's prompt template and system prompt are left out.
        """
        self.name, self.source, self._as_served = model.name, under_adapters(model), as_served
        if model.chat_template and not re.search(r"{[{%]", model.chat_template):
            raise InputError(
                f"model.chat_template is {model.chat_template[:80]!r}, which is no Jinja template. It takes the "
                "template's text, not a path or a name: paste the text into params.yaml, under `chat_template: |-`."
            )
        self.tokenizer = load_tokenizer(model)
        template = model.chat_template or _own_template(self.tokenizer)
        # Written into the template, so that whoever serves the export builds the prompt that training saw.
        fixed = "".join(f"{{% set {key} = {json.dumps(value)} %}}" for key, value in model.template_options.items())
        self.tokenizer.chat_template = fixed + (with_prompt(template, model) if for_task else without_prompt(template))
        if model.prompt_template:  # saved with the tokenizer, for whoever fills it from columns
            self.tokenizer.init_kwargs["prompt_template"] = model.prompt_template
        self._tool_turns = ToolTurns(lambda messages, tools: self._render(messages, tools=tools), model.name)
        declared_stops, self.context_length, self._vocabulary_size = _declared_limits(model)
        self._checked_roles: set[tuple[str, ...]] = set()
        self.check_roles(("user",))
        if for_task and model.system_prompt:
            self._check_system_prompt(model.system_prompt)
        [self.end_of_turn] = self._known([self._find_end_of_turn()])
        self._can_sanitize = hasattr(self.tokenizer, "sanitize_control_tokens")
        # These two are saved with the tokenizer as well.
        self.tokenizer.chat_control_tokens, self.tokenizer.sanitize_control_tokens = role_markers(self.tokenizer), True
        self.control, self._markers = control_tokens(self.tokenizer), any_of(self.tokenizer.chat_control_tokens)
        self.stop_ids = frozenset({self.end_of_turn, self.tokenizer.eos_token_id, *declared_stops} - {None})
        self.piece: Callable[[int], str] = cache(lambda token: self.text([token]))

    def prompts_of(self, problems: Sequence[Problem]) -> list[Tokens]:
        return self.prompts([each.messages for each in problems], [each.tools for each in problems])

    def prompts(self, conversations: Sequence[list[Message]], tools: Sequence[Tools] = ()) -> list[Tokens]:
        """Only the template writes control tokens: any in a message stay text. `tools` has each conversation's."""
        if not conversations:
            return []
        rows = list(zip(conversations, tools or [[]] * len(conversations), strict=True))
        texts = [self.render(*row, add_generation_prompt=True) for row in rows]
        for messages in conversations:
            if all(message["role"] != "tool" and "tool_calls" not in message for message in messages):
                self.check_roles(tuple(message["role"] for message in messages))
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [
            self._sanitized(self._tool_turns.fitted(messages, own), tools=own or None, add_generation_prompt=True)
            if self.control.search(_strings(messages) + str(own))
            else self._known(ids)
            for (messages, own), ids in zip(rows, encoded, strict=True)
        ]

    def render(self, messages: list[Message], tools: Tools | None = None, add_generation_prompt: bool = False) -> str:
        fitted = self._tool_turns.fitted(messages, tools or [])
        return self._render(fitted, quote=True, tools=tools or None, add_generation_prompt=add_generation_prompt)

    def encode_rendered(self, text: str) -> Tokens:
        """Text that the template wrote, whose control tokens are meant."""
        return self._known(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def continuation(self, text: str) -> Tokens:
        """Text that follows a line break. Nothing in it becomes a special token but the tags of thinking."""
        tags = {tag: self._special[tag] for pair in THINKING_TAGS for tag in pair if tag in self._special}
        pieces = re.split(f"({any_of(tags).pattern})", text)
        encoded = (self._known([tags[piece]]) if piece in tags else self._as_text(piece) for piece in pieces)
        return tuple(token for tokens in encoded for token in tokens)

    def response(self, text: str) -> Tokens:
        return (*self.continuation(text), self.end_of_turn)

    def text(self, tokens: Sequence[int]) -> str:
        """Without special tokens, but for those that mark thinking: a grader must tell that from the answer."""
        shown = [token for token in tokens if token not in self._hidden]
        return str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    def room(self, used: int, wanted: int) -> int:
        """How many of the wanted tokens fit after `used`, in the model's context."""
        if self.context_length is None:
            return wanted
        if used >= self.context_length:
            raise InputError(
                f"A prompt of {used} tokens fills the context of {self.name} ({self.context_length}). "
                "Lower data.max_prompt_tokens, or use a model with a longer context."
            )
        return min(wanted, self.context_length - used)

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def check_roles(self, roles: tuple[str, ...]) -> None:
        """Refuse a template that leaves a user's message out of a conversation with these roles."""
        if self._as_served or roles in self._checked_roles:
            return
        probe: list[Any] = [{"role": role, "content": f"7305{turn}9148"} for turn, role in enumerate(roles)]
        rendered = self._render(probe, add_generation_prompt=True)
        if any(message["role"] == "user" and message["content"] not in rendered for message in probe):
            raise InputError(
                f"The chat template of {self.name} drops the user's message from a conversation of "
                f"[{', '.join(roles)}], so the model would never see the problem. "
                "Set model.chat_template to a template that writes the content of each of `messages`."
            )
        self._checked_roles.add(roles)

    @cached_property
    def _special(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _hidden(self) -> frozenset[int]:
        tags = [tag for pair in THINKING_TAGS for tag in pair]  # some are a special token and then a word
        marks = {id_ for text, id_ in self._special.items() if any(tag.startswith(text) for tag in tags)}
        return frozenset({*self._special.values(), *self.tokenizer.all_special_ids} - marks)

    def _check_system_prompt(self, text: str) -> None:
        if text.strip() not in self._render([{"role": "user", "content": "?"}], add_generation_prompt=True):
            raise InputError(
                f"The chat template of {self.name} drops system messages. Put the text in model.prompt_template."
            )

    def _known(self, tokens: Sequence[int]) -> Tokens:
        """A tokenizer may have more tokens than its model, so long as none of those is used."""
        if tokens and (highest := max(tokens)) >= self._vocabulary_size:
            raise InputError(
                f"The tokenizer of {self.name} does not fit its model: {self.tokenizer.decode([highest])!r} is token "
                f"{highest}, but the model knows only {self._vocabulary_size}. Use the tokenizer that it was trained "
                "with. If you added tokens, call resize_token_embeddings before you save the model."
            )
        return tuple(tokens)

    def _sanitized(self, messages: list[Message], **options: Any) -> Tokens:
        problem = (
            f"The text {str(messages[-1]['content'])[:60]!r} or an earlier turn spells a control token of {self.name}"
        )
        if not self._can_sanitize:
            raise InputError(f"{problem}. Install transformers 5.25 or later, which keeps it as text, or remove it.")
        try:
            options |= {"sanitize_control_tokens": True, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
            return self._known(self.tokenizer.apply_chat_template(messages, **options))
        except ValueError as error:
            raise InputError(f"{problem}. {error}. Remove it from the row.") from error

    def _as_text(self, text: str) -> Tokens:
        # Some tokenizers put a space before the first word of a text, which must not appear mid-response.
        anchor, joined = self._encode("\n"), self._encode("\n" + text)
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else self._encode(text)

    def _encode(self, text: str) -> Tokens:
        if self._markers.search(text):
            return self._sanitized([{"role": "user", "content": text}], chat_template="{{ messages[0].content }}")
        return self._known(
            self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        )

    def _render(self, messages: list[Message], quote: bool = False, **options: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
            has_ours = "system" not in str(messages) and re.search(r'system="[^"]', self.tokenizer.chat_template)
            remedy = "Put model.system_prompt into model.prompt_template" if has_ours else "Correct the row"
            roles = ", ".join(message["role"] for message in messages)
            row = f", such as {messages[0]['content'][:60]!r}" if quote else ""
            raise InputError(
                f"The chat template of {self.name} fails on a conversation of [{roles}]{row}: {error}. "
                f"{remedy}, or set model.chat_template."
            ) from error

    def _find_end_of_turn(self) -> int:
        """The template's closing token, which need not be the tokenizer's end of text."""
        reply = "Zq7reply"
        rendered = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}])
        closing = self.tokenizer.encode(rendered.rpartition(reply)[2], add_special_tokens=False)
        added = self.tokenizer.added_tokens_decoder
        token = next(
            (token for token in closing if token in added and added[token].special), self.tokenizer.eos_token_id
        )
        if token is None:
            raise InputError(f"{self.name} has no token that ends a response. Give its tokenizer an eos_token.")
        return int(token)


def check_chat_template(model: ModelSettings, with_system_prompt: bool = False) -> None:
    """Raise `InputError` if the template is a path, fails, or drops the user's message. Loads no weights."""
    Chat(model).check_roles(("system", "user") if with_system_prompt else ("user",))


def prompt_token_counter(model: ModelSettings) -> Callable[[Sequence[Problem]], list[int]]:
    chat = Chat(model)
    return lambda problems: [len(prompt) for prompt in chat.prompts_of(problems)]


def _strings(messages: list[Message]) -> str:
    return "\n".join(str(value) for message in messages for value in message.values())


def _own_template(tokenizer: Any) -> str:
    """Some models have a second template for tools, which is joined to the first."""
    if isinstance(named := tokenizer.chat_template, dict) and "tool_use" in named:
        return "{% if tools %}" + named["tool_use"] + "{% else %}" + tokenizer.get_chat_template() + "{% endif %}"
    return str(tokenizer.get_chat_template()) if named else PLAIN_TEMPLATE


def _declared_limits(model: ModelSettings) -> tuple[list[int], int | None, float]:
    """The stop ids, the context length and the number of tokens that a model's files declare."""
    if (base := under_adapters(model)).name in BUILTIN:
        return [], 8192, math.inf
    config, stops = load_config(base).get_text_config(), None
    with contextlib.suppress(OSError):  # the file is optional
        stops = GenerationConfig.from_pretrained(base.name, revision=base.revision or "main").eos_token_id
    length = getattr(config, "max_position_embeddings", None)
    tokens: Any = getattr(config, "vocab_size", math.inf)
    tokens = tokens if base == model else tokens_needed(model, tokens)
    return [stops] if isinstance(stops, int) else list(stops or []), length, tokens

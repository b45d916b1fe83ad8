"""The one owner of chat tokens: how prompts and responses become ids, and where a response ends."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jinja2
from transformers import AutoConfig, GenerationConfig

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.control_tokens import any_of, control_tokens, role_markers
from nudgeflow.models.loading import load_tokenizer
from nudgeflow.models.source import BUILTIN
from nudgeflow.problem import Message, Problem
from nudgeflow.system.errors import InputError

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' }}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)

Tokens = tuple[int, ...]


class Chat:
    def __init__(self, model: ModelSettings, *, as_served: bool = False) -> None:
        """`as_served` accepts a template that drops the message, so that a champion with one can be scored and lose."""
        self.name, self._as_served = model.name, as_served
        if model.chat_template and not re.search(r"{[{%]", model.chat_template):
            raise InputError(
                f"model.chat_template is {model.chat_template[:80]!r}, which is no Jinja template. It takes the "
                "template's text, not a path or a name: paste the text into params.yaml, under `chat_template: |-`."
            )
        self.tokenizer = load_tokenizer(model)
        own = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else PLAIN_TEMPLATE
        # Written into the template, so that whoever serves the export builds the prompt that training saw.
        fixed = "".join(f"{{% set {key} = {json.dumps(value)} %}}" for key, value in model.template_options.items())
        self.tokenizer.chat_template = fixed + (model.chat_template or own)
        self._checked_roles: set[tuple[str, ...]] = set()
        self.check_roles(("user",))
        self.end_of_turn = self._find_end_of_turn()
        self._can_sanitize = hasattr(self.tokenizer, "sanitize_control_tokens")
        # These two are saved with the tokenizer as well.
        self.tokenizer.chat_control_tokens, self.tokenizer.sanitize_control_tokens = role_markers(self.tokenizer), True
        self._control, self._markers = control_tokens(self.tokenizer), any_of(self.tokenizer.chat_control_tokens)
        declared_stops, self.context_length = _declared_limits(model)
        self.stop_ids = frozenset({self.end_of_turn, self.tokenizer.eos_token_id, *declared_stops} - {None})
        self.piece: Callable[[int], str] = cache(lambda token: self.text([token]))

    def prompts(self, conversations: Sequence[list[Message]]) -> list[Tokens]:
        """Only the template writes control tokens: any in a message stay text."""
        if not conversations:
            return []
        texts = [self._render(messages, quote=True, add_generation_prompt=True) for messages in conversations]
        for messages in conversations:
            self.check_roles(tuple(message["role"] for message in messages))
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [
            self._sanitized(messages, add_generation_prompt=True)
            if self._control.search(_strings(messages))
            else tuple(ids)
            for messages, ids in zip(conversations, encoded, strict=True)
        ]

    def continuation(self, text: str) -> Tokens:
        """Text that follows a line break. It stays text: nothing in it becomes a special token."""
        # Some tokenizers put a space before the first word of a text, which must not appear mid-response.
        anchor, joined = self._encode("\n"), self._encode("\n" + text)
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else self._encode(text)

    def response(self, text: str) -> Tokens:
        return (*self.continuation(text), self.end_of_turn)

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))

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

    def _sanitized(self, messages: list[Message], **options: Any) -> Tokens:
        problem = f"The text {messages[-1]['content'][:60]!r} or an earlier turn spells a control token of {self.name}"
        if not self._can_sanitize:
            raise InputError(f"{problem}. Install transformers 5.25 or later, which keeps it as text, or remove it.")
        try:
            options |= {"sanitize_control_tokens": True, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
            return tuple(self.tokenizer.apply_chat_template(messages, **options))
        except ValueError as error:
            raise InputError(f"{problem}. {error}. Remove it from the row.") from error

    def _encode(self, text: str) -> Tokens:
        if self._markers.search(text):
            return self._sanitized([{"role": "user", "content": text}], chat_template="{{ messages[0].content }}")
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))

    def _render(self, messages: list[Message], quote: bool = False, **options: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
            roles = ", ".join(message["role"] for message in messages)
            row = f", such as {messages[0]['content'][:60]!r}" if quote else ""
            raise InputError(
                f"The chat template of {self.name} fails on a conversation of [{roles}]{row}: {error}. "
                "Correct the row, or set model.chat_template."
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


def _strings(messages: list[Message]) -> str:
    return "\n".join(str(value) for message in messages for value in message.values())


def _declared_limits(model: ModelSettings) -> tuple[list[int], int | None]:
    """The stop ids and the context length that a model's files declare."""
    if model.name in BUILTIN:
        return [], 8192
    config = AutoConfig.from_pretrained(model.name, revision=model.revision, trust_remote_code=model.trust_remote_code)
    stops = None
    with contextlib.suppress(OSError):  # the file is optional
        stops = GenerationConfig.from_pretrained(model.name, revision=model.revision or "main").eos_token_id
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return [stops] if isinstance(stops, int) else list(stops or []), length


def check_chat_template(model: ModelSettings, with_system_prompt: bool = False) -> None:
    """Raise `InputError` if the template is a path, fails, or drops the user's message. Loads no weights."""
    Chat(model).check_roles(("system", "user") if with_system_prompt else ("user",))


def prompt_token_counter(model: ModelSettings) -> Callable[[Sequence[Problem]], list[int]]:
    chat = Chat(model)
    return lambda problems: [len(prompt) for prompt in chat.prompts([problem.messages for problem in problems])]

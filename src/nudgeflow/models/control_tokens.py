"""The tokens that structure a chat, which only a template may write and users' text may not."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

import jinja2

_MARKER_SHAPE = re.compile(r"\s*[^\w\s].*\w.*[^\w\s]\s*")  # `<User>` or `[INST]`, but no word or run of spaces
_PART_OF_A_REPLY = re.compile("think|answer", re.IGNORECASE)  # prompts ask for these tags, and solutions hold them


def role_markers(tokenizer: Any) -> list[str]:
    """The added tokens that the template writes around turns, but that are not flagged as special."""
    written = ""
    for roles in (["user"], ["user", "assistant", "user"], ["system", "user"]) if tokenizer.chat_template else ():
        with contextlib.suppress(jinja2.TemplateError):  # not every template takes every role
            probe = [{"role": role, "content": "0"} for role in roles]
            written += tokenizer.apply_chat_template(probe, tokenize=False, add_generation_prompt=True)
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.special]
    found = {text for text in added if text in written and _MARKER_SHAPE.fullmatch(text)}
    declared = getattr(tokenizer, "chat_control_tokens", None) or ()
    return sorted({text for text in found if not _PART_OF_A_REPLY.search(text)}.union(declared))


def control_tokens(tokenizer: Any) -> re.Pattern[str]:
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return any_of([*special, *role_markers(tokenizer)])


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def break_up(text: str, tokens: re.Pattern[str]) -> str:
    """The text with a space inside each of the tokens, so that no tokenizer of any kind reads one."""
    return re.sub(f"(?={tokens.pattern}).", r"\g<0> ", text, flags=re.DOTALL)

"""Whether a reasoning model got past its thinking to an answer."""

import re
from collections.abc import Sequence
from functools import lru_cache

from nudgeflow.models.chat import Chat

# What opens and closes the thinking, in the chat templates in wide use.
TAGS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|channel|>final"),
)
PROMPT_TAIL = 128  # tokens; enough for a tag and some first words, even in bytes


def ends_in_thinking(chat: Chat, prompt: Sequence[int], response: Sequence[int]) -> bool:
    """`response` is without its stop token. The opening tag may be the template's."""
    text = chat.tokenizer.decode(list(response))  # with the special tokens, as the tags may be among those
    if (awaited := awaited_tag(chat, prompt)) and awaited not in text:
        return True
    for opening, closing in TAGS:
        _, closed, after = text.rpartition(closing)
        # Within a line, a tag that is no token of the model's is only spoken of.
        place = "" if opening in _added_tokens(chat) else r"^[ \t]*"
        if re.search(place + re.escape(opening), after, re.MULTILINE) or (closed and not after.strip()):
            return True
    return False


def awaited_tag(chat: Chat, prompt: Sequence[int]) -> str | None:
    """The closing tag of the thinking that the template opened at the end of this prompt, if it did."""
    tail = chat.tokenizer.decode(list(prompt[-PROMPT_TAIL:]))
    for opening, closing in TAGS:
        _, opened, since = tail.rpartition(opening)
        # A user's message may have the tag too, but more follows that than the template's own words.
        if opened and closing not in since and (not since.strip() or _turn_opening(chat).endswith(opening + since)):
            return closing
    return None


@lru_cache(maxsize=4)
def _turn_opening(chat: Chat) -> str:
    return str(chat.tokenizer.decode(list(chat.prompts([[{"role": "user", "content": "?"}]])[0])))


@lru_cache(maxsize=4)
def _added_tokens(chat: Chat) -> frozenset[str]:
    return frozenset(chat.tokenizer.get_added_vocab())

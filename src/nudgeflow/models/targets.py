"""The tokens that SFT teaches for an assistant's turn, and where a reasoning model's thinking ends."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.prefix_tree import shared_length
from nudgeflow.models.templates import THINKING_TAGS, Tools
from nudgeflow.problem import Message

PROMPT_TAIL = 128  # tokens; enough for a tag and some first words, even in bytes

# Put inside each control token that a user's text spells. The text is cut there, so the token cannot form.
CUT = "\U000f0000"
_PLACEHOLDER = "Zq7reply"


def target(chat: Chat, history: list[Message], prompt: Tokens, turn: Message, tools: Tools) -> Tokens:
    """The tokens of `turn`, up to and including the stop token. They follow `prompt`, which encodes `history`."""
    turn, awaited = _with_cuts(turn, chat.control), awaited_tag(chat, prompt)
    opening = chat.render(history, tools, add_generation_prompt=True)
    text = _rendered_turn(chat, history, opening, turn, tools, awaited)
    if text is None:
        reasoning, answer = _split_reasoning(turn, awaited)
        written = turn["content"].removesuffix(answer["content"])
        only_closes = (
            awaited and awaited in written and not written.lstrip().startswith(tuple(tag for tag, _ in THINKING_TAGS))
        )
        thinking = written if only_closes else _thinking(reasoning, awaited, opening)
        text = thinking + _answer(chat, history, answer, tools)
    if text.rstrip() == turn["content"] + chat.tokenizer.decode([chat.end_of_turn]):
        return chat.response(turn["content"].replace(CUT, ""))
    tokens = _encode(chat, opening, prompt, text)
    if stop := next((index + 1 for index, token in enumerate(tokens) if token in chat.stop_ids), 0):
        return tokens[:stop]
    return (*_encode(chat, opening, prompt, text.rstrip()), chat.end_of_turn)


def _rendered_turn(
    chat: Chat, history: list[Message], opening: str, turn: Message, tools: Tools, awaited: str | None
) -> str | None:
    """The rendered turn, if it continues the prompt and has lost nothing."""
    reasoning, answer = _split_reasoning(turn, awaited)
    in_field = bool(reasoning) and _renders_reasoning(chat)
    given = _with_reasoning(answer, reasoning) if in_field else turn
    whole = chat.render([*history, given], tools)
    text = whole.removeprefix(opening)
    if not whole.startswith(opening) or not _has_content(text, answer):
        return None
    if awaited and (awaited not in text or text.lstrip().startswith(tuple(tag for tag, _ in THINKING_TAGS))):
        return None
    kept = in_field or not reasoning or ("reasoning_content" not in turn and _has_content(text, turn))
    return text if kept and reasoning in text else None


def _answer(chat: Chat, history: list[Message], answer: Message, tools: Tools) -> str:
    """The turn from where its content begins, for templates that open a past turn unlike a new one."""
    before = chat.render([*history, {"role": "assistant", "content": _PLACEHOLDER}], tools).partition(_PLACEHOLDER)[0]
    whole = chat.render([*history, answer], tools)
    text = whole[shared_length(before, whole) :]
    return text if _has_content(text, answer) else answer["content"]


def _thinking(reasoning: str, awaited: str | None, opening: str) -> str:
    if awaited:  # without its closing tag, the answer would earn nothing
        return f"{reasoning}\n{awaited}\n\n" if reasoning else f"{awaited}\n\n"
    is_off = opening.rstrip().endswith(tuple(closing for _, closing in THINKING_TAGS))
    return f"<think>\n{reasoning}\n</think>\n\n" if reasoning and not is_off else ""


def _split_reasoning(turn: Message, awaited: str | None) -> tuple[str, Message]:
    """The reasoning, from its own field or from between tags, and the turn without it."""
    answer: Any = {key: value for key, value in turn.items() if key != "reasoning_content"}
    for opening, closing in THINKING_TAGS:
        thought, closed, rest = turn["content"].partition(closing)
        if closed and (thought.lstrip().startswith(opening) or closing == awaited):
            return thought.lstrip().removeprefix(opening).strip(), answer | {"content": rest.lstrip()}
    return turn.get("reasoning_content", ""), answer


def _with_reasoning(answer: Message, reasoning: str) -> Any:
    return {**answer, **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)}


@lru_cache(maxsize=4)
def _renders_reasoning(chat: Chat) -> bool:
    turn = _with_reasoning({"role": "assistant", "content": "!"}, _PLACEHOLDER)
    return _PLACEHOLDER in chat.render([{"role": "user", "content": "?"}, turn])


def _has_content(text: str, turn: Message) -> bool:
    """Beside a call, some templates have no place for text."""
    return "tool_calls" in turn or turn["content"].strip() in text


def _with_cuts(value: Any, control: re.Pattern[str]) -> Any:
    """Puts `CUT` inside every control token in the value's strings, except the tags of thinking."""
    if isinstance(value, dict):
        return {_with_cuts(key, control): _with_cuts(item, control) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_cuts(item, control) for item in value]
    if not isinstance(value, str):
        return value
    tags = {tag for pair in THINKING_TAGS for tag in pair}
    return control.sub(lambda token: token[0] if token[0] in tags else token[0][0] + CUT + token[0][1:], value)


def _encode(chat: Chat, opening: str, prompt: Tokens, text: str) -> Tokens:
    first, *others = text.split(CUT)
    joined = chat.encode_rendered(opening + first)
    tokens = joined[len(prompt) :] if joined[: len(prompt)] == prompt else _after_line_break(chat, first)
    return (*tokens, *(token for piece in others for token in _after_line_break(chat, piece)))


def _after_line_break(chat: Chat, text: str) -> Tokens:
    """Some tokenizers put a space before the first word of a text, which must not appear mid-response."""
    anchor, joined = chat.encode_rendered("\n"), chat.encode_rendered("\n" + text)
    return joined[len(anchor) :] if joined[: len(anchor)] == anchor else chat.encode_rendered(text)


def ends_in_thinking(chat: Chat, prompt: Sequence[int], response: Sequence[int]) -> bool:
    """Whether a reasoning model stopped before it got to an answer.

    `response` is without its stop token. The opening tag may be in the prompt, written by the template.
    """
    text = chat.tokenizer.decode(list(response))  # with the special tokens, as the tags may be among those
    if (awaited := awaited_tag(chat, prompt)) and awaited not in text:
        return True
    for opening, closing in THINKING_TAGS:
        _, closed, after = text.rpartition(closing)
        # A tag that is not one of the model's tokens counts only at the start of a line. Elsewhere it is a mention.
        place = "" if opening in _added_tokens(chat) else r"^[ \t]*"
        if re.search(place + re.escape(opening), after, re.MULTILINE) or (closed and not after.strip()):
            return True
    return False


def awaited_tag(chat: Chat, prompt: Sequence[int]) -> str | None:
    """The closing tag of the thinking that the template opened at the end of this prompt, if it did."""
    tail = chat.tokenizer.decode(list(prompt[-PROMPT_TAIL:]))
    for opening, closing in THINKING_TAGS:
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

"""Writes a form as grammars for one model, and has llguidance say which tokens a grammar allows next."""

import json
import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from nudgeflow.config.forms import Form
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.targets import target
from nudgeflow.problem import Message

log = logging.getLogger(__name__)

# Where the text is certain, llguidance would otherwise impose its own tokens, which need not be those that SFT taught.
HEADER = '%llguidance {"no_forcing": true}\n'
KEPT_GRAMMARS = 64


def can_hold(chat: Chat) -> bool:
    """Whether llguidance can read the model's tokenizer."""
    try:
        llguidance.hf.from_tokenizer(chat.tokenizer, eos_token=chat.end_of_turn, slices=[])
    except ValueError as error:
        log.warning("The answers of %s are not held to their form, as its tokenizer is unusual: %s", chat.name, error)
        return False
    return True


def with_grammars(form: Form, chat: Chat) -> Form:
    """Raises `InputError` for a schema that cannot be enforced."""
    [empty] = _as_taught(["{}"], chat)
    opening = empty[: next(index for index, token in enumerate(empty) if "{" in chat.piece(token))]
    if form.json_schema is not None:
        check_schema(form.json_schema)
        stops = ",".join(map(str, sorted(chat.stop_ids)))
        start = " ".join([*(f"<[{token}]>" for token in opening), f'" "? body " "? <[{stops}]>'])
        grammars = [f"{HEADER}start: {start}\nbody: %json {json.dumps(form.json_schema)}"]
    elif form.lettered:
        letters = _as_taught(ascii_uppercase, chat)
        grammars = [_one_of(letters[:count]) for count in range(2, len(letters) + 1)]
    else:
        grammars = [_one_of(_as_taught(form.choices, chat))]
    return form.model_copy(update={"grammars": grammars, "opening_tokens": len(opening)})


def _as_taught(texts: Iterable[str], chat: Chat) -> list[Tokens]:
    history: list[Message] = [{"role": "user", "content": "?"}]
    [prompt] = chat.prompts([history])
    return [target(chat, history, prompt, {"role": "assistant", "content": text}, []) for text in texts]


def _one_of(answers: Sequence[Tokens]) -> str:
    """A prefix tree of tokens. A grammar of text would also allow spellings in other tokens, which were not taught."""
    following: dict[Tokens, dict[int, None]] = {}
    for tokens in answers:
        for length, token in enumerate(tokens):
            following.setdefault(tokens[:length], {})[token] = None
    names = {prefix: f"after{index}" if prefix else "start" for index, prefix in enumerate(following)}
    rules = (
        f"{names[prefix]}: " + " | ".join(f"<[{token}]> {names.get((*prefix, token), '')}" for token in tokens)
        for prefix, tokens in following.items()
    )
    return HEADER + "\n".join(rules)


def check_schema(schema: dict[str, Any], texts: Iterable[str] = ()) -> None:
    """Raises `InputError` unless llguidance can enforce the schema, and would let each of the texts through."""
    blank = LLMatcher(LLTokenizer("byte"), f"start: %json {json.dumps(schema)}", log_level=0)
    if blank.is_error():
        raise InputError(f"The JSON schema cannot be enforced ({_cause(blank)}). Simplify it.")
    for text in texts:
        matcher = blank.deep_copy()
        if not (matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()):
            raise InputError(f"The JSON schema would forbid the answer {text[:200]!r}. Correct one of the two.")


class Matchers:
    """Makes a matcher for each response. A grammar is compiled once."""

    def __init__(self, tokenizer: Any, width: int, stop_ids: frozenset[int]) -> None:
        """`width` is that of the model's logits."""
        words = llguidance.hf.from_tokenizer(tokenizer, max(width, len(tokenizer)), sorted(stop_ids))
        self._blank = lru_cache(KEPT_GRAMMARS)(lambda grammar: LLMatcher(words, grammar, log_level=0))

    def start(self, grammar: str, written: Sequence[int] = ()) -> LLMatcher:
        matcher: LLMatcher = self._blank(grammar).deep_copy()
        matcher.consume_tokens(list(written))
        return matcher


def allowed_tokens(matcher: LLMatcher) -> np.ndarray:
    """For each token of the vocabulary, whether it may come next."""
    bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
    if matcher.is_error():  # it would allow a stop token, and so end the answer in silence
        raise InputError(
            f"An answer cannot be held to its form ({_cause(matcher)}). "
            "Simplify the schema, or set evaluation.constrain to false."
        )
    return np.unpackbits(bits, bitorder="little").view(bool)


def _cause(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0]

"""The `choice` grader: which one label, or which option, does a response commit to?"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import NamedTuple

from nudgeflow.config.model import cell_text
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.matching import after_thinking, announced, unwrappings

SEPARATOR = re.compile(r"[\s_]+|(?<=\w)-(?=\w)")
# A label ends where a word does. Scripts without spaces have no such ends.
JOINED = r"[^\W\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]"
DENIED_BEFORE = re.compile(
    r"(?:\b(?:not|never|neither|nor|no|rather than|instead of|rule out|except)|n['\u2019]t|不是|不)"
    r"(?: (?:an?|the|be|about|really|very|option|choice|choose|say))*[ *\"'`(]*$",
    re.IGNORECASE,
)
DENIED_AFTER = re.compile(
    r"[*\"'`) ]*(?:is|are|would be) (?:wrong|incorrect|false|not\b)|[*\"'`) ]*isn['\u2019]t", re.I
)
HEDGE = re.compile(r"\b(?:or|and|maybe|perhaps|possibly|either|also|actually|wait|could be|might be)\b|[/?]|或", re.I)
REASON = re.compile(r"(?:[.!]\s|\n|,? ?\(?\b(?:because|since|as|which)\b| [-\u2013\u2014] |: )")
# `A` and `I` are words too: before another word they count only where that could not follow an article or a pronoun.
LETTER = re.compile(
    rf"(?<!{JOINED})(?<!['\u2019°-])(?:(?!I['\u2019]|[AI] (?!(?:is|or|and|because|since|as|seems)\b)[a-z\d])([A-Z])"
    rf"|(?<=\()([a-z])(?=\)))(?!{JOINED}|-\w)"
)
MAX_CHARACTERS = 20_000  # of a response's end


class Mention(NamedTuple):
    start: int
    end: int
    label: str


@lru_cache(maxsize=2**14)
def label_key(text: str) -> str:
    """Equal for `card_arrival`, `Card arrival` and `card-arrival`, but not for `C` and `C++`."""
    return SEPARATOR.sub(" ", unicodedata.normalize("NFKC", text).casefold()).strip().removesuffix(".") or text


def grade_choice(problem: Problem, response: str) -> Grade:
    if not (gold := cell_text(problem.reference)):
        return Grade.excuse("unusable", "no gold answer")
    given = _choices(tuple(problem.choices), problem.lettered, gold).chosen(after_thinking(response)[-MAX_CHARACTERS:])
    if given is None:
        return Grade.of("wrong", "it names no label, or several")
    is_right = label_key(given) == label_key(gold)
    return Grade("correct" if is_right else "wrong", float(is_right), given, label=given)


@lru_cache(maxsize=256)
def _choices(names: tuple[str, ...], lettered: bool, gold: str) -> "Choices":
    if lettered:
        return Choices(list(ascii_uppercase[: len(names)]), names)
    if all(re.fullmatch("[A-Ja-j]", name) for name in (*names, gold)):  # the options stand in the question
        return Choices(list("ABCDEFGHIJ"[: max(5, *(ord(name.upper()) - ord("@") for name in (*names, gold)))]), [])
    return _labels(names if label_key(gold) in map(label_key, names) else (*names, gold))


@lru_cache(maxsize=16)
def _labels(names: tuple[str, ...]) -> "Choices":
    return Choices([], names)


class Choices:
    """Labels, or options under `letters`. An option may be named by its letter or by its text."""

    def __init__(self, letters: Sequence[str], texts: Sequence[str]) -> None:
        self._letters = letters
        spelt = {label_key(text): label for text, label in zip(texts, letters or texts, strict=False) if text.strip()}
        self._by_key = spelt | {letter.lower(): letter for letter in letters}
        # The longest first, so that `not spam` is not read as `spam`.
        self._keys = sorted(
            (key for key in spelt if not letters or len(key) > 1 or key.isdigit()), key=len, reverse=True
        )
        words = [r"[\s_-]+".join(map(re.escape, (key.rstrip("?.!") or key).split(" "))) for key in self._keys]
        either = "|".join(f"({pattern})" for pattern in words) or "(?!)"
        self._texts = re.compile(
            rf"(?<!{JOINED})(?<![-+])(?<!\d\.)(?:{either})(?!{JOINED}|-\w|[+#]|\.\d)", re.IGNORECASE
        )

    def chosen(self, reply: str) -> str | None:
        reply = unicodedata.normalize("NFKC", reply)
        said = announced(reply)
        if label := self._whole(reply) or (said and self._whole(said)):
            return label
        if said and any(self._mentions(said)):
            return self._only(said)
        return self._whole(reply.rpartition("\n")[2], last_of=reply) or self._only(reply)

    def _whole(self, text: str, last_of: str = "") -> str | None:
        """If the text is nothing but a label. One that ends a list of labels commits to nothing."""
        if last_of and any(map(self._whole, last_of.splitlines()[:-1])):
            return None
        keys = [label_key(layer) for layer in unwrappings(text)]
        keys += [keys[-1].strip("()[]:! ")]
        return next((self._by_key[key] for key in keys if key in self._by_key), None)

    def _only(self, text: str) -> str | None:
        """The one label that the text names, or that it opens with before it gives its reasons."""
        mentions = list(self._mentions(text))
        if not mentions:
            return None
        first, rest = mentions[0], text[mentions[0].end :]
        if len({mention.label for mention in mentions}) == 1:
            return None if re.match(r"[*\"'`) ]*,? ?(?:or\b|/)", rest) else first.label
        other = next(mention for mention in mentions if mention.label != first.label)
        between = text[first.end : other.start]
        reason = REASON.search(between)
        explains = reason and re.search(r"\w", between[reason.start() :]) and not HEDGE.search(between)
        opens = not re.search(r"\w", text[: first.start]) and not re.search(r"(?m)^\W*[A-Z][.)] ", rest)
        return first.label if explains and opens and not re.search(r"(?i)\b(?:actually|wait|instead)\b", rest) else None

    def _mentions(self, text: str) -> Iterator[Mention]:
        """In order, without those that the text denies."""
        found = [
            Mention(*each.span(), self._by_key[self._keys[(each.lastindex or 1) - 1]])
            for each in self._texts.finditer(text)
        ]
        found += [
            Mention(*each.span(), each[0].upper())
            for each in LETTER.finditer(text)
            if each[0].upper() in self._letters and not any(start <= each.start() < end for start, end, _ in found)
        ]
        for mention in sorted(found):
            before = text[max(0, mention.start - 40) : mention.start]
            if not DENIED_BEFORE.search(before) and not DENIED_AFTER.match(text, mention.end):
                yield mention

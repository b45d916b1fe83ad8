"""When two prompts, or two golds, are the same."""

import hashlib
import re
import unicodedata
from fractions import Fraction
from functools import lru_cache

from nudgeflow.problem import Message

# Prose punctuation is left out. Marks that change a sum stay: operators, 0.5, 5!, 3:4, f'(x).
TOKEN = re.compile(
    r"""[^\W\d_]+
    | \d+(?:[.:]\d+|,\d{3}(?!\d))*!*
    | (?<!\w)\.\d+
    | [^\s.,;:!?'"`$\-\u2018\u2019\u201c\u201d\u2026\u200b\ufeff]
    | (?<![^\W\d_]{2})- | -(?![^\W\d_]{2})
    | (?<=\))! | (?<=\b[a-z])! | '+(?=\()""",
    re.VERBOSE,
)
PLAIN_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3}){1,20}|\d{1,60})(?:\.\d{1,60})?|[-+]?\d{1,60}/[1-9]\d{0,60}")
DECIMAL_COMMA = re.compile(r"^-?(?:0,\d+|\d[\d.]*,(?:\d\d?|\d{4,}))$")
LATEX_STYLE = re.compile(r"\\left|\\right|\\[!,;]|[\s$]|(?<=\\)[dt](?=frac)")


def normalise(text: str) -> str:
    """The words, numbers and symbols of a text with a space between each, without its case and punctuation."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\u2212", "-").replace("\u2013", "-")
    return " ".join(filter(None, map(_normalise_word, text.casefold().split())))


@lru_cache(maxsize=2**17)  # words recur, and a look-up is several times quicker than the pattern
def _normalise_word(word: str) -> str:
    return " ".join(TOKEN.findall(word))


def prompt_text(prompt: str | list[Message]) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)


def problem_id(prompt: str | list[Message]) -> str:
    text = prompt_text(prompt)
    return digest(normalise(text) or text)


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def plain_number(answer: str | None) -> Fraction | None:
    return Fraction(answer.replace(",", "")) if answer and PLAIN_NUMBER.fullmatch(answer) else None


def gold_key(answer: str) -> str:
    """Equal for `025`, `25` and `25.0`, and for LaTeX that differs only in style."""
    if answer.isascii() and answer.isdigit():
        return answer.lstrip("0") or "0"
    number = plain_number(answer)
    return LATEX_STYLE.sub("", answer).casefold() if number is None else str(number)

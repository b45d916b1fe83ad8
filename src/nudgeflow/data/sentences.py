"""Cuts a prompt where an instruction may end and a question begin."""

import re
import unicodedata
from functools import lru_cache

from nudgeflow.data.identity import normalise

BREAK = re.compile(
    r"""[\n"`\u201c\u201d\u00ab\u00bb\u300c\u300d]
    | [.?;]\s | (?<=!)\s | :\s | (?<!\d):
    | [\u3002\uff1f\uff01\uff1a\uff1b\u0964\u061f]
    | </?[A-Za-z_]+> | \[/?[A-Z]{3,}\] | \*\*(?!\s*\d)""",
    re.VERBOSE,
)
HEADING = re.compile(r"(?:\# ?)*(?:(?:problem|question|exercise|q) (?:\# )?\d+)?")
# Thai, Lao, Burmese, Khmer, kana and Chinese put no spaces between words, so each character counts as one.
UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def sentences(text: str) -> list[str]:
    """Its sentences, lines, quotations and labels such as `Question:`, each normalised."""
    return list(filter(None, map(_normalise, BREAK.split(text))))


@lru_cache(maxsize=2**15)  # a template's sentences recur
def _normalise(sentence: str) -> str:
    if not sentence.isascii():
        sentence = UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", sentence).replace("\u3001", " "))
    words = normalise(sentence)
    return "" if HEADING.fullmatch(words) else words

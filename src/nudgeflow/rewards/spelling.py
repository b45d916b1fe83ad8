"""Rewrites numbers as people type them, in any script, into the ASCII that the maths grader reads."""

import re
import unicodedata
from decimal import Decimal

OTHER_SCRIPTS = "\u0400-\u1cff\u3040-\ud7af"  # Cyrillic to Hangul: letters that formulas do not use
FULL_WIDTH = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
PUNCTUATION = {"\N{MINUS SIGN}": "-", "\N{IDEOGRAPHIC FULL STOP}": ".\n", "\N{DEVANAGARI DANDA}": ".\n", "\r": ""}
PUNCTUATION |= {"\N{IDEOGRAPHIC COMMA}": ", ", "\N{ARABIC COMMA}": ", ", "\N{IDEOGRAPHIC SPACE}": " "}
PUNCTUATION |= {"\N{ARABIC DECIMAL SEPARATOR}": ".", "\N{ARABIC THOUSANDS SEPARATOR}": ",", "\N{NO-BREAK SPACE}": " "}
ASCII = FULL_WIDTH | str.maketrans(PUNCTUATION)
LIST_COMMA = re.compile("(?<![\uff10-\uff19])\N{FULLWIDTH COMMA}")  # only among full-width digits does it group them
MYRIADS = dict.fromkeys("万萬만", 10**4) | dict.fromkeys("亿億억", 10**8)
IN_MYRIADS = re.compile(rf"(?<![\d.,])(?:\d{{1,4}}(?:\.\d{{1,8}})?[{''.join(MYRIADS)}]){{1,2}}(?:\d{{4}}(?!\d))?")
BOLD_COMMAND = re.compile(r"\\(?:mathbf|boldsymbol|bm|pmb)\s?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
BOLD_MARKS = re.compile(r"(?<![\w)}])\*\*([^*\n]+)\*\*(?![\d(])")  # `2**3` is a power


def in_ascii(text: str) -> str:
    """Digits and punctuation only. Unicode's own folding would also turn `2²` into `22`."""
    text = LIST_COMMA.sub(", ", text).translate(ASCII)
    if text.isascii():
        return text
    text = re.sub(r"[^\D0-9]", lambda digit: str(unicodedata.decimal(digit[0])), text)
    text = re.sub("[¼-¾⅐-⅞]", lambda fraction: " " + unicodedata.normalize("NFKD", fraction[0]), text)
    return IN_MYRIADS.sub(_sum_of_myriads, text.replace("\N{FRACTION SLASH}", "/"))


def without_bold(formula: str) -> str:
    return re.sub(r"\\bf\b ?", "", BOLD_MARKS.sub(r"\1", BOLD_COMMAND.sub(r" \1", formula)))


def _sum_of_myriads(number: re.Match[str]) -> str:
    terms = re.findall(r"([\d.]+)(\D?)", number[0])
    total = sum((Decimal(count) * MYRIADS.get(scale, 1) for count, scale in terms), Decimal())
    return f"{total.normalize():f}"

"""Whether a row that resembles an evaluation row is that same problem, or only of its kind.

A gold that few rows have, and that both share, settles it. A class label or a missing gold does not: tickets from one
template resemble each other too. Then the text in common must be rare, so that it singles out these two rows.
"""

import re
from enum import Enum, auto
from fractions import Fraction

import numpy as np

from nudgeflow.data.corpus import DIGIT, Wording
from nudgeflow.data.identity import gold_key, normalise, plain_number

MIN_PAIRS = 8  # a shorter question is found only word for word
MIN_WORDS = 3  # a shorter one, only where it is all that both rows ask
FEW_ROWS, MANY_ROWS = 4, 30
MIN_RARE_PAIRS = 4  # one name in a template's slot makes two or three
MIN_SHARED_TESTS = 2
INSTRUCTION_SHARE = 0.25
NUMERIC_LABEL_SHARE = 0.08
OPERATORS = frozenset("+-*/^=<>%\u00d7\u00f7")
CHOICE = re.compile(r"\(?[a-j][.)]?")
QUANTITY = re.compile(r"\\?\$?(-?\d[\d,./]*)(?:\\?%|\^\{?\\circ\}?|\u00b0| [^\W\d]{2,}[^\d]*)?")
FRACTION = re.compile(r"\\frac(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))")


class GoldMatch(Enum):
    SAME = auto()
    OTHER = auto()
    FOREIGN = auto()  # they differ, but their datasets may only name things differently
    UNKNOWN = auto()  # one is missing, is an option's letter against its text, or may spell the other's value


def is_copy(row: Wording, evaluated: Wording) -> bool:
    """Whether one's whole question stands in the other, word for word, or they have the same tests."""
    if sum(_is_rare(test, row, evaluated) for test in row.tests & evaluated.tests) >= MIN_SHARED_TESTS:
        return True
    golds = compare_golds(row, evaluated)
    if golds is GoldMatch.OTHER:
        return False
    if row.forms and row.sentences == evaluated.sentences and row.problem.kind != "code":
        return True
    for inner, outer in ((evaluated, row), (row, evaluated)):
        for text in inner.forms & outer.passages(with_template=outer is row):
            words = text.count(" ") + 1
            if words < MIN_WORDS and not (text in outer.forms and (words > 1 or golds is GoldMatch.SAME)):
                continue
            if golds is GoldMatch.FOREIGN and (words < MIN_WORDS or " ".join(inner.own) not in text):
                continue
            if _gold_settles_it(golds, row, evaluated):
                return True
            if _only_instructions_are_missing(inner, outer) and _is_rare(text, row, evaluated):
                return True
    return False


def is_near_copy(row: Wording, evaluated: Wording, shared_pairs: np.ndarray) -> bool:
    """For two rows that share most of their word pairs."""
    golds = compare_golds(row, evaluated)
    if golds in (GoldMatch.OTHER, GoldMatch.FOREIGN):
        return False
    shorter, longer = sorted((row, evaluated), key=lambda wording: len(wording.words))
    words, remaining = shorter.words, iter(" ".join(longer.sentences).split())
    if len(words) <= MIN_PAIRS:
        return False
    if not all(word in remaining for word in words if word in OPERATORS or word.rstrip("!")[-1:].isdigit()):
        return False
    if _gold_settles_it(golds, row, evaluated):
        return True
    strict = row.corpus is evaluated.corpus or golds is GoldMatch.SAME
    rare = row.corpus.rows_with_pair[shared_pairs] <= _few(row, FEW_ROWS if strict else MANY_ROWS)
    rare &= evaluated.corpus.rows_with_pair[shared_pairs] <= _few(evaluated, FEW_ROWS)
    return bool(rare.sum() >= MIN_RARE_PAIRS)


def compare_golds(first: Wording, second: Wording) -> GoldMatch:
    one, other = first.problem.gold_text, second.problem.gold_text
    if not one or not other:
        return GoldMatch.UNKNOWN
    keys = gold_key(one), gold_key(other)
    if keys[0] == keys[1]:
        return GoldMatch.SAME
    numbers = _quantity(one), _quantity(other)
    if numbers[0] is not None and numbers[0] == numbers[1]:
        return GoldMatch.SAME
    if first.corpus is second.corpus:
        return GoldMatch.OTHER
    if _is_choice(first) != _is_choice(second):
        return GoldMatch.UNKNOWN
    known_to_the_other = keys[0] in second.corpus.golds, keys[1] in first.corpus.golds
    if None in numbers and DIGIT.search(one + other) and not all(known_to_the_other):
        return GoldMatch.UNKNOWN  # `x=3`, `3 m` and `three` may all be 3
    if None not in numbers or any(known_to_the_other):
        return GoldMatch.OTHER
    spelt = {normalise(gold.replace("_", " ")) for gold in (one, other)}
    return GoldMatch.SAME if len(spelt) == 1 else GoldMatch.FOREIGN


def _quantity(answer: str) -> Fraction | None:
    """The value of `18`, `$18`, `18 eggs` or `\\frac{36}{2}`."""
    if parts := FRACTION.fullmatch(gold_key(answer)):
        return plain_number("/".join(filter(None, parts.groups())))
    found = QUANTITY.fullmatch(answer)
    return plain_number(found[1].rstrip(".") if found else answer)


def _is_choice(row: Wording) -> bool:
    """Whether its dataset's golds are the letters or the indices of options."""
    golds = row.corpus.golds
    if len(golds) > 10:
        return False
    indices = row.corpus.rows >= 5 * len(golds) and all(len(gold) == 1 and gold.isdigit() for gold in golds)
    return indices or all(map(CHOICE.fullmatch, golds))


def _gold_settles_it(golds: GoldMatch, row: Wording, evaluated: Wording) -> bool:
    if golds is not GoldMatch.SAME:
        return False
    gold = gold_key(row.problem.gold_text)
    rows = row.corpus.golds[gold]
    # Sums share their results by chance, which does not make those labels.
    computed = plain_number(gold) is not None and sum(bool(DIGIT.match(word)) for word in row.words) > 1
    is_common = rows > max(FEW_ROWS, row.corpus.rows * (NUMERIC_LABEL_SHARE if computed else 0.002))
    return not is_common


def _only_instructions_are_missing(inner: Wording, outer: Wording) -> bool:
    """A sentence that some rows of both datasets have fills a slot, and is part of the question."""
    missing = set(inner.sentences) - set(inner.own) - set(outer.sentences)
    return all(not outer.corpus.share(part) or inner.corpus.share(part) >= INSTRUCTION_SHARE for part in missing)


def _is_rare(passage: str, row: Wording, evaluated: Wording) -> bool:
    if evaluated.corpus.rows_with_passage(passage) > _few(evaluated, FEW_ROWS):
        return False
    # A long one may have been copied many times, but what a tenth of all rows say is their template.
    most = row.corpus.rows // 10 if passage.count(" ") >= MIN_PAIRS else 0
    return row.corpus.rows_with_passage(passage) <= _few(row, max(most, MANY_ROWS))


def _few(row: Wording, least: int) -> int:
    """How many rows may share a phrase by chance, in a dataset as large as this row's."""
    return max(least, row.corpus.rows // 5000)

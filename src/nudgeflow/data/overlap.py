"""Finds the rows that occur in an evaluation set, whatever template or instruction either is wrapped in.

A gold that few rows have, and that both share, settles it. A class label or a missing gold does not: tickets from one
template resemble each other too. Then the text in common must be rare, so that it singles out these two rows.

`EvaluationSet` finds candidates, and `is_copy` and `is_near_copy` judge them. Copies are looked up by the hashes of
whole questions and of runs of sentences. In a near copy, the longer row contains most of the shorter one's word pairs,
weighted by rarity. Containment, unlike MinHash's Jaccard index, still sees a short problem inside a long instruction.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from fractions import Fraction
from functools import cached_property

import numpy as np
from scipy.sparse import csr_matrix

from nudgeflow.data.corpus import DIGIT, FEATURES, Corpus, Wording, word_pairs
from nudgeflow.data.identity import gold_key, normalise, plain_number
from nudgeflow.problem import Problem

MIN_PAIRS = 8  # a shorter question is found only word for word
MIN_WORDS = 3  # a shorter question is found only where it is the whole of both rows
FEW_ROWS, MANY_ROWS = 4, 30
MIN_RARE_PAIRS = 4  # one name in a template's slot makes two or three
MIN_SHARED_TESTS = 2
INSTRUCTION_SHARE = 0.25
NUMERIC_LABEL_SHARE = 0.08
OPERATORS = frozenset("+-*/^=<>%\u00d7\u00f7")
CHOICE = re.compile(r"\(?[a-j][.)]?")
QUANTITY = re.compile(r"\\?\$?(-?\d[\d,./]*)(?:\\?%|\^\{?\\circ\}?|\u00b0| [^\W\d]{2,}[^\d]*)?")
FRACTION = re.compile(r"\\frac(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))")

# A row is looked up by its rarest pairs, which keeps the search linear in the number of rows.
ANCHORS = 12
MAX_ROWS_PER_ANCHOR = 30
MIN_ANCHOR_SHARE = 0.3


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


class Prompts:
    """Problems with their wording, worked out once however many sets they are compared with."""

    def __init__(self, problems: Sequence[Problem], corpora: Mapping[str, Corpus]) -> None:
        """`corpora` has each problem's whole dataset, by name."""
        self.problems = problems
        self.rows = [corpora[problem.dataset].wording(problem) for problem in problems]

    @cached_property
    def pairs(self) -> csr_matrix:
        return word_pairs(self.rows)

    @cached_property
    def forms(self) -> "_HashIndex":
        return _HashIndex(row.forms | row.tests for row in self.rows)

    @cached_property
    def passages(self) -> "_HashIndex":
        return _HashIndex(row.passages() for row in self.rows)


class EvaluationSet:
    """A held-out split or a benchmark, indexed so that its problems can be found in other data."""

    def __init__(self, problems: Sequence[Problem], threshold: float, corpora: Mapping[str, Corpus]) -> None:
        self.problems, self._threshold = problems, threshold
        self._exact = {problem.id: problem for problem in problems}
        self._own = Prompts(list(self._exact.values()), corpora)
        self._passages = _HashIndex(row.passages(with_template=False) for row in self._own.rows)
        self._has_long_prompts = any(len(row.words) > MIN_PAIRS for row in self._own.rows)
        if self._has_long_prompts:
            rows_with = np.bincount(self._own.pairs.indices, minlength=FEATURES)
            self._weights = np.log((len(self._exact) + 1) / np.maximum(rows_with, 1)).astype(np.float32)
            self._totals = self._own.pairs @ self._weights
            self._anchors = _anchors(self._own.pairs, rows_with).T.tocsr()

    def matches(self, prompts: Prompts) -> dict[int, Problem]:
        """For each of the prompts that occurs here, by its index, the problem that it matches."""
        ids = (problem.id for problem in prompts.problems)
        found = {row: self._exact[key] for row, key in enumerate(ids) if key in self._exact}
        for row, own in sorted({*self._own.forms.join(prompts.passages), *self._passages.join(prompts.forms)}):
            if row not in found and is_copy(prompts.rows[row], self._own.rows[own]):
                found[row] = self._own.problems[own]
        if self._has_long_prompts and len(found) < len(prompts.problems):
            for row, own, shared in self._similar(prompts.pairs):
                if row not in found and is_near_copy(prompts.rows[row], self._own.rows[own], shared):
                    found[row] = self._own.problems[own]
        return found

    def _similar(self, pairs: csr_matrix) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each row with each of this set's that is close to it, and the word pairs that they share."""
        hits = (pairs @ self._anchors).tocoo()
        likely = hits.data >= MIN_ANCHOR_SHARE
        all_rows, all_own, totals = hits.row[likely], hits.col[likely], pairs @ self._weights
        for start in range(0, len(all_rows), 10_000):
            rows, own = all_rows[start : start + 10_000], all_own[start : start + 10_000]
            shared = pairs[rows].multiply(self._own.pairs[own])
            close = shared @ self._weights >= (self._threshold - 1e-4) * np.minimum(totals[rows], self._totals[own])
            for hit in np.flatnonzero(close).tolist():
                yield int(rows[hit]), int(own[hit]), shared.indices[shared.indptr[hit] : shared.indptr[hit + 1]]


class _HashIndex:
    """Some texts of each row, as sorted hashes."""

    def __init__(self, texts: Iterable[set[str]]) -> None:
        entries = ((hash(text), row) for row, own in enumerate(texts) for text in own)
        table = np.fromiter(entries, np.dtype((np.int64, 2)))
        self._hashes, self._rows = table[np.argsort(table[:, 0], kind="stable")].T.copy()

    def join(self, other: "_HashIndex") -> Iterator[tuple[int, int]]:
        """The other's rows with those here that have a text in common."""
        starts, ends = (self._hashes.searchsorted(other._hashes, side) for side in ("left", "right"))
        for hit in np.flatnonzero(starts < ends).tolist():
            for own in self._rows[starts[hit] : ends[hit]][:MAX_ROWS_PER_ANCHOR].tolist():
                yield int(other._rows[hit]), own


def _anchors(pairs: csr_matrix, rows_with: np.ndarray) -> csr_matrix:
    """Each row's rarest features, with weights that sum to one."""
    counts = rows_with[pairs.indices]
    rare = counts <= MAX_ROWS_PER_ANCHOR
    rows = np.repeat(np.arange(pairs.shape[0]), np.diff(pairs.indptr))[rare]
    columns = pairs.indices[rare][np.argsort(rows * (MAX_ROWS_PER_ANCHOR + 1) + counts[rare], kind="stable")]
    rarest = np.arange(len(rows)) - np.searchsorted(rows, rows) < ANCHORS
    rows, columns = rows[rarest], columns[rarest]
    return csr_matrix((1 / np.bincount(rows)[rows], (rows, columns)), shape=pairs.shape, dtype=np.float32)

"""Finds the prompts that occur in an evaluation set, exactly or nearly.

Two prompts are near duplicates when the longer contains most of the shorter's word pairs, and all of its numbers and
operators in order, and their numeric answers agree. Containment, unlike MinHash's Jaccard index, still sees a short
problem inside a long instruction. Pairs are weighted by rarity, so a template that all rows share counts for little.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_matrix

from nudgeflow.data.identity import normalise, plain_number, problem_id
from nudgeflow.problem import Problem

FEATURES = 2**22
MIN_PAIRS = 8  # shorter prompts match only exactly
# A row is looked up by its rarest pairs, which keeps the search linear in the number of rows.
ANCHORS = 12
MAX_ROWS_PER_ANCHOR = 30
MIN_ANCHOR_SHARE = 0.3
OPERATORS = frozenset("+-*/^=<>%\u00d7\u00f7")


class Prompts:
    """Problems with their word pairs, worked out once however many sets they are compared with."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = problems

    @cached_property
    def pairs(self) -> csr_matrix:
        from sklearn.feature_extraction import FeatureHasher  # takes seconds, and short prompts never need it

        hasher = FeatureHasher(FEATURES, input_type="string", alternate_sign=False, dtype=np.float32)
        matrix = hasher.transform(_features(_words(problem)) for problem in self.problems)
        matrix.data[:] = 1
        return matrix


class EvaluationSet:
    def __init__(self, problems: Sequence[Problem], threshold: float) -> None:
        self.problems, self._threshold = problems, threshold
        self._exact = {_exact_key(problem): problem for problem in problems}
        self._has_long_prompts = any(len(_words(problem)) > MIN_PAIRS for problem in problems)
        if self._has_long_prompts:
            self._pairs = Prompts(problems).pairs
            rows_with = np.bincount(self._pairs.indices, minlength=FEATURES)
            self._weights = np.log((len(problems) + 1) / np.maximum(rows_with, 1)).astype(np.float32)
            self._totals = self._pairs @ self._weights
            self._anchors = _anchors(self._pairs, rows_with).T.tocsr()

    def matches(self, prompts: Prompts) -> dict[int, Problem]:
        """For each of the prompts that occurs here, by its index, the problem that it matches."""
        keys = map(_exact_key, prompts.problems)
        found = {row: self._exact[key] for row, key in enumerate(keys) if key in self._exact}
        if self._has_long_prompts and len(found) < len(prompts.problems):
            for row, own in self._similar(prompts.pairs):
                if row not in found and _same_problem(prompts.problems[row], self.problems[own]):
                    found[row] = self.problems[own]
        return found

    def _similar(self, pairs: csr_matrix) -> Iterator[tuple[int, int]]:
        hits = (pairs @ self._anchors).tocoo()
        likely = hits.data >= MIN_ANCHOR_SHARE
        all_rows, all_own, totals = hits.row[likely], hits.col[likely], pairs @ self._weights
        for start in range(0, len(all_rows), 10_000):
            rows, own = all_rows[start : start + 10_000], all_own[start : start + 10_000]
            shared = pairs[rows].multiply(self._pairs[own]) @ self._weights
            close = shared >= (self._threshold - 1e-4) * np.minimum(totals[rows], self._totals[own])
            yield from zip(rows[close].tolist(), own[close].tolist(), strict=True)


def _anchors(pairs: csr_matrix, rows_with: np.ndarray) -> csr_matrix:
    """Each row's rarest features, with weights that sum to one."""
    counts = rows_with[pairs.indices]
    rare = counts <= MAX_ROWS_PER_ANCHOR
    rows = np.repeat(np.arange(pairs.shape[0]), np.diff(pairs.indptr))[rare]
    columns = pairs.indices[rare][np.argsort(rows * (MAX_ROWS_PER_ANCHOR + 1) + counts[rare], kind="stable")]
    rarest = np.arange(len(rows)) - np.searchsorted(rows, rows) < ANCHORS
    rows, columns = rows[rarest], columns[rarest]
    return csr_matrix((1 / np.bincount(rows)[rows], (rows, columns)), shape=pairs.shape, dtype=np.float32)


def _without_system(problem: Problem) -> str:
    """Another system prompt does not make another problem."""
    if isinstance(problem.prompt, str):
        return problem.prompt
    return "\n".join(message["content"] for message in problem.prompt if message["role"] != "system")


def _exact_key(problem: Problem) -> str:
    return problem.id if isinstance(problem.prompt, str) else problem_id(_without_system(problem))


def _words(problem: Problem) -> list[str]:
    return normalise(_without_system(problem)).split()


def _features(words: list[str]) -> list[str]:
    """The numbers together are a feature too: in templated problems, they may be the only rare one."""
    return [*map(" ".join, pairwise(words)), "#".join(filter(str.isdigit, words))]


def _same_problem(first: Problem, second: Problem) -> bool:
    answers = plain_number(first.answer), plain_number(second.answer)
    if None not in answers and answers[0] != answers[1]:
        return False
    shorter, longer = sorted((_words(first), _words(second)), key=len)
    if len(shorter) <= MIN_PAIRS:
        return False
    remaining = iter(longer)
    return all(word in remaining for word in shorter if word in OPERATORS or word.rstrip("!")[-1:].isdigit())

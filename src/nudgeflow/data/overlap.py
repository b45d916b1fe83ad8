"""Finds the rows that occur in an evaluation set, whatever template or instruction either is wrapped in.

This is the search for candidates, and sameness.py judges them. Copies are looked up by the hashes of whole questions
and of runs of sentences. Near copies are those where the longer row contains most of the shorter's word pairs, weighted
by rarity. Containment, unlike MinHash's Jaccard index, still sees a short problem inside a long instruction.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
from scipy.sparse import csr_matrix

from nudgeflow.data.corpus import FEATURES, Corpus, word_pairs
from nudgeflow.data.sameness import MIN_PAIRS, is_copy, is_near_copy
from nudgeflow.problem import Problem

# A row is looked up by its rarest pairs, which keeps the search linear in the number of rows.
ANCHORS = 12
MAX_ROWS_PER_ANCHOR = 30
MIN_ANCHOR_SHARE = 0.3


class Prompts:
    """Problems with their wording, worked out once however many sets they are compared with."""

    def __init__(self, problems: Sequence[Problem], corpora: Mapping[str, Corpus] | None = None) -> None:
        """`corpora` has each problem's whole dataset, by name. By default the problems stand for their datasets."""
        self.problems = problems
        corpora = corpora or _corpora_of(problems)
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

    def __init__(
        self, problems: Sequence[Problem], threshold: float, corpora: Mapping[str, Corpus] | None = None
    ) -> None:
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


def _corpora_of(problems: Sequence[Problem]) -> dict[str, Corpus]:
    datasets = defaultdict(list)
    for problem in problems:
        datasets[problem.dataset].append(problem)
    return {name: Corpus(partial(list, rows)) for name, rows in datasets.items()}


def _anchors(pairs: csr_matrix, rows_with: np.ndarray) -> csr_matrix:
    """Each row's rarest features, with weights that sum to one."""
    counts = rows_with[pairs.indices]
    rare = counts <= MAX_ROWS_PER_ANCHOR
    rows = np.repeat(np.arange(pairs.shape[0]), np.diff(pairs.indptr))[rare]
    columns = pairs.indices[rare][np.argsort(rows * (MAX_ROWS_PER_ANCHOR + 1) + counts[rare], kind="stable")]
    rarest = np.arange(len(rows)) - np.searchsorted(rows, rows) < ANCHORS
    rows, columns = rows[rarest], columns[rarest]
    return csr_matrix((1 / np.bincount(rows)[rows], (rows, columns)), shape=pairs.shape, dtype=np.float32)

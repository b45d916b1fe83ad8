"""Finds twins: rows that differ only in a reference number or an opening.

A twin key is the id that the shared text has as a prompt of its own, so a row without either keeps its id and split.
Reference numbers and stock openings are known from the row alone, and that key decides the split. Any other opening is
known only by the rest being rare in the data. That may change as rows are added, so such a key moves no row.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from nudgeflow.data.corpus import Corpus, word_pairs
from nudgeflow.data.identity import gold_key, problem_id
from nudgeflow.data.sameness import FEW_ROWS, MANY_ROWS, MIN_RARE_PAIRS
from nudgeflow.data.twin_text import after_openings, twin_text
from nudgeflow.problem import Problem

TEMPLATE_SHARE = 0.02  # of all rows. A text that more of them end with is a template


class _Keys(NamedTuple):
    placing: str  # of the text without references and stock openings, if it has any
    endings: tuple[str, ...]  # of what follows each sentence that may be an opening


class Twins:
    """The twin keys of every dataset's rows."""

    def __init__(self, corpora: Mapping[str, Corpus]) -> None:
        self._corpora = corpora
        self._keys: dict[tuple[str, str], _Keys] = {}
        for corpus, problem in self._rows():
            question = corpus.questions.text(problem)
            text = twin_text(problem, question)
            endings = tuple(map(problem_id, after_openings(problem, text)))
            if text != question or endings:
                self._keys[problem.dataset, problem.id] = _Keys(problem_id(text) if text != question else "", endings)
        self._questions = Counter[str]()  # by key, how many have it
        self._stock_endings = self._find_stock_endings() if self._keys else set()

    def placing_key(self, dataset: str, row_id: str) -> str:
        return keys.placing if (keys := self._keys.get((dataset, row_id))) else ""

    def keys(self, problem: Problem) -> list[str]:
        """The key of the shortest text comes last."""
        if (keys := self._keys.get((problem.dataset, problem.id))) is None:
            return []
        return [key for key in (keys.placing, *(key for key in keys.endings if key not in self._stock_endings)) if key]

    def shared_key(self, problem: Problem, question_id: str) -> str:
        """The one that its twins have too. Empty if it has none."""
        if not self._keys:
            return ""
        return next((key for key in reversed([question_id, *self.keys(problem)]) if self._questions[key] > 1), "")

    def _rows(self) -> Iterator[tuple[Corpus, Problem]]:
        return ((corpus, problem) for corpus in self._corpora.values() for problem in corpus.problems())

    def _find_stock_endings(self) -> set[str]:
        """Those that make no twins: their rows' golds differ, or their wording is common. Also counts the keys."""
        endings = {key for keys in self._keys.values() for key in keys.endings}
        wanted = endings | {keys.placing for keys in self._keys.values()}
        whole, ending = defaultdict(set), defaultdict(set)
        golds: dict[str, set[str]] = defaultdict(set)
        for corpus, problem in self._rows():
            keys = self._keys.get((problem.dataset, problem.id), _Keys("", ()))
            question = next(iter(corpus.questions.aliases(problem.id)), problem.id)
            if (own := keys.placing or question) in wanted:
                whole[own].add(question)
            for key in keys.endings:
                ending[key].add(question)
            for key in endings.intersection((own, *keys.endings)):
                golds[key].add(gold_key(problem.gold_text))
        rows = sum(corpus.rows for corpus in self._corpora.values())
        most = max(FEW_ROWS, min(MANY_ROWS, rows * TEMPLATE_SHARE))
        sizes = {key: len(questions | whole.get(key, set())) for key, questions in ending.items()}
        stock = {key for key, size in sizes.items() if size > most or len(golds[key]) > 1}
        stock |= self._commonly_worded({key: size for key, size in sizes.items() if size > 1 and key not in stock})
        self._questions.update(
            {key: len(questions) for key, questions in whole.items() if key in stock or key not in sizes}
        )
        self._questions.update({key: size for key, size in sizes.items() if key not in stock})
        return stock

    def _commonly_worded(self, sizes: Mapping[str, int]) -> set[str]:
        """Those of these endings that have too few word pairs of their own, as a filled template has."""
        common = set()
        for corpus in self._corpora.values() if sizes else ():
            texts = self._endings_in(corpus, sizes)
            while batch := dict(islice(texts, 5000)):
                pairs = word_pairs([corpus.wording(Problem("", text)) for text in batch.values()])
                for row, key in enumerate(batch):
                    rows_with = corpus.rows_with_pair[pairs.indices[pairs.indptr[row] : pairs.indptr[row + 1]]]
                    if ((rows_with > 0) & (rows_with <= max(sizes[key], FEW_ROWS))).sum() < MIN_RARE_PAIRS:
                        common.add(key)
        return common

    def _endings_in(self, corpus: Corpus, wanted: Mapping[str, int]) -> Iterator[tuple[str, str]]:
        for problem in corpus.problems():
            keys = self._keys.get((problem.dataset, problem.id))
            if keys and any(key in wanted for key in keys.endings):
                texts = after_openings(problem, twin_text(problem, corpus.questions.text(problem)))
                yield from (pair for pair in zip(keys.endings, texts, strict=True) if pair[0] in wanted)

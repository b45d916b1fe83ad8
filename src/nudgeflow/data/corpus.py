"""What a dataset's rows have in common, and what that leaves as each row's own wording."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, pairwise, takewhile
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from nudgeflow.data.identity import KeptSplits, Questions, digest, gold_key, sentences
from nudgeflow.data.layouts.code import without_instructions
from nudgeflow.problem import Problem

FEATURES = 2**22
SAMPLE_ROWS = 2000
# The share of rows from which a sentence is a template's. One with a number may well be part of the problem.
TEMPLATE_SHARE, NUMBERED_TEMPLATE_SHARE = 0.02, 0.2
INSTRUCTION_SHARE = 0.95
DIGIT = re.compile(r"\d")
TESTS_COMPARED, MIN_TEST_CHARACTERS = 3, 20
INNER_SENTENCES, OUTER_SENTENCES = 3, 12  # the longest passage that is looked for inside a prompt, and at its ends


class Wording(NamedTuple):
    """One row's text, split into its dataset's template and its own words, for the overlap search."""

    problem: Problem
    corpus: "Corpus"
    sentences: list[str]
    own: list[str]  # the sentences that are not the template's
    forms: set[str]  # the question as one text, with and without the template
    tests: set[str]  # the hashes of a program's first test cases

    @property
    def words(self) -> list[str]:
        return " ".join(self.own).split()

    def passages(self, with_template: bool = True) -> set[str]:
        """The runs of sentences that may be another row's whole question, and the tests."""
        found, own = self.forms | self.tests, self.own
        for length in range(1, min(len(own), OUTER_SENTENCES)):
            found.add(" ".join(own[:length]))
            found.add(" ".join(own[-length:]))
        parts = self.sentences if with_template else own
        for start in range(len(parts) if len(parts) > 2 or parts != own else 0):
            found.update(" ".join(parts[start : start + length + 1]) for length in range(INNER_SENTENCES))
        return found


class Corpus:
    """A dataset's statistics, which tell its template from its questions. `read` streams its rows on each call."""

    def __init__(self, read: Callable[[], Iterable[Problem]], kept: KeptSplits | None = None) -> None:
        self._read = read
        self.questions = Questions(read, kept)
        self.golds = Counter[str]()
        sample = heapq.nsmallest(SAMPLE_ROWS, self._counting_golds(), key=lambda problem: problem.id[::-1])
        self.rows = self.golds.total()
        self._sampled = max(len(sample), 1)
        self._counts = Counter[str]()
        golds: dict[str, set[str]] = defaultdict(set)
        for problem in sample:
            for sentence in set(self._sentences(problem)):
                self._counts[sentence] += 1
                golds[sentence].add(gold_key(problem.gold_text) or problem.id)
        # An instruction says nothing of the answer, whereas the stock phrase of one class of tickets does.
        self._template = {
            sentence
            for sentence, count in self._counts.items()
            if count >= min(3, len(sample))
            and (len(golds[sentence]) > 1 or count == len(sample) > 1)
            and self.share(sentence) >= (NUMBERED_TEMPLATE_SHARE if DIGIT.search(sentence) else TEMPLATE_SHARE)
        }
        self._instruction = {sentence for sentence in self._template if self.share(sentence) >= INSTRUCTION_SHARE}
        texts = [" ".join(self._own(self._sentences(problem))).split() for problem in sample]
        self._opening = " ".join(_common_start(texts)) + " "
        self._closing = " " + " ".join(_common_start([words[::-1] for words in texts])[::-1])

    def problems(self) -> Iterable[Problem]:
        return self._read()

    def wording(self, problem: Problem) -> Wording:
        parts = self._sentences(problem)
        own = self._own(parts)
        text = " ".join(own)
        forms = {" ".join(parts), text}
        if self._sampled > 2:  # a template may share its sentence with the question: "Calculate 3+4"
            forms.add(text.removeprefix(self._opening).removesuffix(self._closing))
        return Wording(problem, self, parts, own, forms - {""}, _first_tests(problem))

    def aliases(self, problem: Problem) -> list[str]:
        """Its ids under other system prompts, and without an instruction that the whole dataset is wrapped in."""
        found = self.questions.aliases(problem.id)
        if self._instruction:
            question = " ".join(sentence for sentence in self._sentences(problem) if sentence not in self._instruction)
            if question and digest(question) not in found:
                return [*(found or [problem.id]), digest(question)]
        return found

    def share(self, sentence: str) -> float:
        """Of the rows, estimated from a sample."""
        return self._counts[sentence] / self._sampled

    def rows_with_passage(self, passage: str) -> int:
        found = self._passages.searchsorted([hash(passage), hash(passage) + 1])
        return int(found[1] - found[0])

    @cached_property
    def rows_with_pair(self) -> np.ndarray:
        counts, rows = np.zeros(FEATURES, np.int32), map(self.wording, self._read())
        while batch := list(islice(rows, 20_000)):
            counts += np.bincount(word_pairs(batch).indices, minlength=FEATURES)
        return counts

    @cached_property
    def _passages(self) -> np.ndarray:
        passages = chain.from_iterable(self.wording(problem).passages() for problem in self._read())
        return np.sort(np.fromiter(map(hash, passages), np.int64))

    def _counting_golds(self) -> Iterator[Problem]:
        for problem in self._read():
            self.golds[gold_key(problem.gold_text)] += 1
            yield problem

    def _sentences(self, problem: Problem) -> list[str]:
        text = self.questions.text(problem)
        return sentences(without_instructions(text) if problem.kind == "code" else text)

    def _own(self, parts: list[str]) -> list[str]:
        if self._template.isdisjoint(parts):
            return parts
        own = [sentence for sentence in parts if sentence not in self._template]
        if own:
            return own
        rarest = min(self._counts[sentence] for sentence in parts)
        return [sentence for sentence in parts if self._counts[sentence] < 2 * rarest]


def _first_tests(problem: Problem) -> set[str]:
    if not (tests := problem.tests):
        return set()
    pairs = zip(tests.get("inputs", ()), tests.get("outputs", ()), strict=False)
    cases = islice(chain(tests.get("asserts", ()), map("=".join, pairs)), TESTS_COMPARED)
    return {digest(text) for case in cases if len(text := "".join(case.split())) >= MIN_TEST_CHARACTERS}


def _common_start(texts: list[list[str]]) -> list[str]:
    return [words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*texts, strict=False))]


def word_pairs(rows: Sequence[Wording]) -> csr_matrix:
    """Which pairs of neighbouring words each row's own wording has."""
    from sklearn.feature_extraction import FeatureHasher  # takes seconds, and short prompts never need it

    hasher = FeatureHasher(FEATURES, input_type="string", alternate_sign=False, dtype=np.float32)
    matrix = hasher.transform(_features(row.words) for row in rows)
    matrix.data[:] = 1
    return matrix


def _features(words: list[str]) -> list[str]:
    """The numbers together are a feature too: in templated problems, they may be the only rare one."""
    return [*map(" ".join, pairwise(words)), "#".join(filter(str.isdigit, words))]

"""Keeps related rows on one side of a split: twins, and the rows of one `data.group_by` value."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nudgeflow.config.data import DataSettings
from nudgeflow.data.corpus import Corpus
from nudgeflow.data.groups import group_keys
from nudgeflow.data.ingest import read_entries
from nudgeflow.data.questions import question_id
from nudgeflow.data.twins import Twins
from nudgeflow.problem import Problem


class Relatives:
    def __init__(self, settings: DataSettings, ingested: Path, corpora: Mapping[str, Corpus]) -> None:
        self._corpora, self._twins = corpora, Twins(corpora)
        # A benchmark is not split, and may well have the same customers.
        self._groups = {
            name: group_keys(read_entries(ingested, name), settings.group_by, name, name in settings.train_names)
            for name in settings.names
            if settings.group_by and name not in settings.benchmarks
        }
        self._group_sizes = Counter(key for keys in self._groups.values() for key in keys.values() if key)

    def placing_id(self, dataset: str, row_id: str) -> str:
        """The hash that decides the row's split."""
        twin_key = self._twins.placing_key(dataset, row_id)
        return self._group(dataset, row_id) or self._corpora[dataset].questions.placing_id(twin_key or row_id)

    def keys(self, problem: Problem) -> list[str]:
        """Those that it has besides its question's id, and that a relative would have too."""
        group = self._group(problem.dataset, problem.id)
        return [*self._twins.keys(problem), *([group] if group else [])]

    def marked(self, problem: Problem) -> Problem:
        """With its `aliases` and its `group`. The same object if it has neither."""
        aliases = self._corpora[problem.dataset].aliases(problem)
        if keys := self.keys(problem):
            aliases = list(dict.fromkeys([*(aliases or [problem.id]), *keys]))
        group = self._group(problem.dataset, problem.id)
        if self._group_sizes[group] < 2:
            group = self._twins.shared_key(problem, aliases[0] if aliases else problem.id)
        return replace(problem, aliases=aliases, group=group) if aliases or group else problem

    def _group(self, dataset: str, row_id: str) -> str:
        return self._groups[dataset].get(row_id, "") if dataset in self._groups else ""


class RelativesOfSet:
    """Finds the relatives of an evaluation set's rows that were placed elsewhere, or are in another dataset."""

    def __init__(self, problems: Sequence[Problem], relatives: Relatives) -> None:
        self._relatives = relatives
        self._by_key = {key: problem for problem in problems for key in relatives.keys(problem)}
        self._by_question = {question_id(problem): problem for problem in problems}

    def matches(self, problems: Sequence[Problem]) -> dict[int, Problem]:
        """For each of the problems that has a relative here, by its index, that relative."""
        found = {}
        for row, problem in enumerate(problems):
            match = self._by_key.get(question_id(problem))
            for key in self._relatives.keys(problem):
                match = match or self._by_key.get(key) or self._by_question.get(key)
            if match:
                found[row] = match
        return found

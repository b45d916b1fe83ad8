"""Chooses which row is kept when a prompt has several: the latest addition decides, by a majority of its rows."""

from collections import Counter, defaultdict
from typing import NamedTuple

from nudgeflow.data.identity import digest, gold_key
from nudgeflow.data.records import SKIPPED, UNANSWERED, UnusableRowError
from nudgeflow.problem import Problem

DUPLICATE = "duplicate"
REPLACED = "replaced by a later row"
CONFLICT = "conflicting answers"
NOT_FAULTS = (DUPLICATE, REPLACED, SKIPPED, UNANSWERED)


class _Summary(NamedTuple):
    key: str
    addition: int
    gold: str
    reference: int  # where there is no gold, a hash of the tests or the reply; else 0
    target_rank: int  # 2 for a worked solution, 1 for only the gold as a target, else 0
    content: int  # a hash of what else training and graders read


class DuplicateIndex:
    """Says which rows repeat, correct or contradict others. It keeps a few bytes of each, so a large dataset fits."""

    def __init__(self) -> None:
        self.places: list[str] = []
        self._summaries: list[_Summary] = []
        self._first: dict[str, int] = {}
        self._repeats: dict[str, list[int]] = defaultdict(list)
        self._opposites: dict[str, str] = {}  # for a preference pair, the key of the opposite preference
        self._resolved: dict[str, dict[int, UnusableRowError]] = {}

    def add(self, problem: Problem, place: str, addition: int = 0) -> None:
        index, summary = len(self.places), _summary_of(problem, addition)
        self.places.append(place)
        self._summaries.append(summary)
        if self._first.setdefault(summary.key, index) != index:
            self._repeats[summary.key].append(index)
        if problem.rejected:
            self._opposites[summary.key] = _key(problem, (problem.rejected, problem.solution))

    def problem_id(self, index: int) -> str:
        return self._summaries[index].key.partition(" ")[0]

    def fault(self, index: int) -> UnusableRowError | None:
        """Why the problem added at `index` is dropped. Ask only once every problem is added."""
        key = self._summaries[index].key
        if (opposite := self._opposites.get(key)) in self._first:
            own, other = self._rows(key)[-1], self._rows(opposite)[-1]
            if self._summaries[other].addition > self._summaries[own].addition:
                return UnusableRowError(REPLACED, f"{self.places[other]} prefers the other reply")
        if key not in self._repeats:
            return None
        if key not in self._resolved:
            self._resolved[key] = self._resolve(self._rows(key))
        return self._resolved[key].get(index)

    def _rows(self, key: str) -> list[int]:
        return [self._first[key], *self._repeats.get(key, ())]

    def _resolve(self, rows: list[int]) -> dict[int, UnusableRowError]:
        """The rows to drop, of those with one prompt. A row that gives no answer overrules none."""
        summaries = {row: self._summaries[row] for row in rows}
        golds: dict[int, str | int] = {row: summary.gold for row, summary in summaries.items() if summary.gold}
        answers = golds or {row: summary.reference for row, summary in summaries.items() if summary.reference}
        answers = answers or dict.fromkeys(rows, "")
        newest = max(summaries[row].addition for row in answers)
        latest = [row for row in answers if summaries[row].addition == newest]
        votes = Counter(answers[row] for row in latest)
        # Different replies to one prompt may all be right, but different golds cannot.
        accepted = _majority(votes) if golds else set(votes)
        examples = {answers[row]: row for row in reversed(latest)}
        leaders = [examples[answer] for answer, _ in votes.most_common(2)]
        agreeing = [row for row in answers if answers[row] in accepted]
        kept = self._best(agreeing) if agreeing else None
        faults = {}
        for row in (row for row in rows if row != kept):
            if kept is not None and (row not in answers or answers[row] in accepted):
                faults[row] = UnusableRowError(DUPLICATE, f"same prompt as {self.places[kept]}")
                continue
            other = self.places[next(each for each in leaders if answers[each] != answers.get(row))]
            if summaries[row].addition < newest:
                faults[row] = UnusableRowError(REPLACED, f"{other} gives the same prompt another answer")
            else:
                remedy = "correct one" if kept is None else "most of its rows agree with that, so correct this one"
                faults[row] = UnusableRowError(CONFLICT, f"{other} gives the same prompt another answer; {remedy}")
        return faults

    def _best(self, rows: list[int]) -> int:
        """The newest row with the fullest target, or an earlier one with its content, so that no output changes."""
        best = max((self._summaries[row] for row in rows), key=lambda summary: (summary.target_rank, summary.addition))
        return next(row for row in rows if self._summaries[row].content == best.content)


def _majority(votes: Counter[str | int]) -> set[str | int]:
    (answer, most), *others = votes.most_common(2)
    return set() if others and others[0][1] == most else {answer}


def _summary_of(problem: Problem, addition: int) -> _Summary:
    gold, tests = gold_key(problem.gold_text), repr(problem.tests) if problem.tests else ""
    reference = "" if gold else tests or (repr((problem.solution, problem.reply)) if problem.has_target else "")
    target_rank = 0
    if problem.has_target:
        target_rank = 1 if gold and not problem.reply and gold_key(problem.solution or "") == gold else 2
    content = hash((target_rank == 2 and problem.solution, target_rank, tests, repr((problem.reply, problem.columns))))
    pair = (problem.solution, problem.rejected) if problem.rejected else ()
    return _Summary(_key(problem, pair), addition, gold, hash(reference) if reference else 0, target_rank, content)


def _key(problem: Problem, pair: tuple[str | None, ...]) -> str:
    """One prompt may carry several preference pairs, and be asked with several sets of tools or calls."""
    calls = [message["tool_calls"] for message in problem.messages if "tool_calls" in message]
    besides = (pair, problem.tools, calls)
    return f"{problem.id} {digest(repr(besides))}" if any(besides) else problem.id

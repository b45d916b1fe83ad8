"""Finds repeated rows, and prompts whose rows disagree on the answer."""

from nudgeflow.data.identity import digest, gold_key
from nudgeflow.data.records import UnusableRowError
from nudgeflow.problem import Problem

DUPLICATE = "duplicate"
CONFLICT = "conflicting answers"


class DuplicateIndex:
    """Says which rows repeat or contradict others. It keeps a few bytes of each, so a large dataset fits."""

    def __init__(self) -> None:
        self.places: list[str] = []
        self._keys: list[str] = []
        self._golds: list[str] = []
        self._kept: dict[str, int] = {}
        self._solved: set[str] = set()
        self._conflicts: dict[str, int] = {}

    def add(self, problem: Problem, place: str) -> None:
        index, key, gold = len(self.places), _key(problem), gold_key(problem.gold_text)
        self.places.append(place)
        self._keys.append(key)
        self._golds.append(gold)
        if gold != self._golds[self._kept.setdefault(key, index)]:
            self._conflicts.setdefault(key, index)
        elif problem.has_target and key not in self._solved:  # of equal rows, keep one that SFT can use
            self._kept[key] = index
            self._solved.add(key)

    def problem_id(self, index: int) -> str:
        return self._keys[index].partition(" ")[0]

    def fault(self, index: int) -> UnusableRowError | None:
        """Why the problem added at `index` is dropped. Final only once every problem is added."""
        key = self._keys[index]
        kept = self._kept[key]
        if key in self._conflicts:
            other = self._conflicts[key] if self._golds[index] == self._golds[kept] else kept
            return UnusableRowError(CONFLICT, f"{self.places[other]} gives the same prompt another answer; correct one")
        return None if kept == index else UnusableRowError(DUPLICATE, f"same prompt as {self.places[kept]}")


def _key(problem: Problem) -> str:
    """One prompt may carry several preference pairs, and be asked with several sets of tools or calls."""
    pair = (problem.solution, problem.rejected) if problem.rejected else ()
    calls = [message["tool_calls"] for message in problem.messages if "tool_calls" in message]
    besides = (pair, problem.tools, calls)
    return f"{problem.id} {digest(repr(besides))}" if any(besides) else problem.id

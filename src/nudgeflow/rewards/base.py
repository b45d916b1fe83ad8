"""What a grader is, as training and evaluation see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from nudgeflow.problem import Problem

Verdict = Literal["correct", "wrong", "timeout", "error", "unusable"]


@dataclass(frozen=True, slots=True)
class Grade:
    verdict: Verdict
    reward: float | None  # None for `error` and `unusable`: the response is left out, not scored zero


class Grader(Protocol):
    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        """One grade for each response, in order."""
        ...

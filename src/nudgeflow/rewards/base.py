"""What a grader is, as training and evaluation see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from nudgeflow.problem import Problem

Verdict = Literal["correct", "wrong", "timeout", "error", "unusable"]

# Limits count CPU time, so that a busy machine changes no verdict. This many times more may pass on the clock.
CLOCK_FACTOR = 4


@dataclass(frozen=True, slots=True)
class Grade:
    verdict: Verdict
    reward: float | None  # None for `error` and `unusable`: the response is left out, not scored zero
    detail: str = field(default="", compare=False)  # why, in a few words for a person

    @classmethod
    def of(cls, verdict: Verdict, detail: str = "") -> "Grade":
        """A pass-or-fail grade: the reward follows from the verdict."""
        return cls(verdict, None if verdict in ("error", "unusable") else float(verdict == "correct"), detail)


class Grader(Protocol):
    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        """One grade for each response, in order."""
        ...

"""Judges: they find the first bad step of a response in progress, and write what should stand there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from nudgeflow.problem import Problem


@dataclass(frozen=True)
class Case:
    problem: Problem
    steps: tuple[str, ...]  # the response so far, each step with its line break
    first_new: int  # the steps before this index are settled
    complete: bool  # the response has ended

    @property
    def key(self) -> tuple[object, ...]:
        return self.problem.id, self.steps, self.first_new, self.complete


@dataclass(frozen=True)
class Verdict:
    """By default, the response is kept as it is."""

    bad_step: int | None = None  # the index of the first bad step; it and all after it are removed
    correction: str = ""  # what the response continues with, line break included
    parsed: bool = True  # False if a model's reply could not be read


class Judge(Protocol):
    def review(self, cases: Sequence[Case]) -> list[Verdict]:
        """One verdict a case, in order."""
        ...

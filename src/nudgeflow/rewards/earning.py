"""What a response earns, the same in training and in evaluation. Only an excused one has no reward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Protocol

from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader

Truncation = Literal["zero", "mask", "grade"]


class Generated(Protocol):
    """A response as a sampler gives it."""

    @property
    def text(self) -> str: ...
    @property
    def truncated(self) -> bool: ...
    @property
    def unfinished_thinking(self) -> bool: ...


def earned_grades(
    grader: Grader, problems: Sequence[Problem], responses: Sequence[Generated], truncated: Truncation
) -> list[Grade]:
    """The grader sees only the responses that can earn something, so that a cut one cannot break it."""
    grades = [forfeit(response, truncated) for response in responses]
    rows = [row for row, grade in enumerate(grades) if grade is None]
    given = iter(grader.grade([problems[row] for row in rows], [responses[row].text for row in rows]) if rows else ())
    return [grade or settle(next(given)) for grade in grades]


def settle(grade: Grade) -> Grade:
    """A response that its grader cannot read counts against its model. Were it left out, garbage would cost nothing."""
    return replace(grade, reward=0.0) if grade.reward is None and not grade.excused else grade


def forfeit(response: Generated, truncated: Truncation) -> Grade | None:
    """The grade of a response that can earn nothing. Its grader never sees it, so that a cut one cannot break it."""
    if response.truncated and truncated == "mask":
        return Grade.excuse("unusable", "truncated")
    if response.truncated and truncated == "zero":
        return Grade.of("wrong", "truncated")
    return Grade.of("wrong", "its thinking never ends") if response.unfinished_thinking else None

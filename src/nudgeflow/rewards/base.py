"""What a grader is, as training and evaluation see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, Protocol

from nudgeflow.config.rewards import RewardSettings, WeightedGrader, entries_of
from nudgeflow.problem import Problem

GradeVerdict = Literal["correct", "wrong", "timeout", "error", "unusable"]
GRADER_OF_KIND = {"math": "math", "code": "code", "dialogue": "reward-model", "general": "exact"}

# Limits count CPU time, so that a busy machine changes no verdict. This many times more may pass on the clock.
CLOCK_FACTOR = 4
# Rewards this close are equal: a sum of parts such as 0.7 + 0.2 + 0.1 misses its mark by rounding.
ROUNDING = 1e-6


@dataclass(frozen=True, slots=True)
class Grade:
    """A grader's result for one response."""

    verdict: GradeVerdict
    reward: float | None  # None where the grader gave none. That counts as 0, unless the response is excused
    detail: str = field(default="", compare=False)  # why, in a few words for a person
    excused: bool = field(default=False, compare=False)  # the failure is not the response's doing, so it is left out
    parts: Mapping[str, float] = field(default_factory=dict, compare=False)  # named scores: of fields, or of graders
    label: str | None = field(default=None, compare=False)  # the one of the problem's choices that the response gave

    @classmethod
    def of(cls, verdict: GradeVerdict, detail: str = "") -> "Grade":
        """A pass-or-fail grade: the reward follows from the verdict."""
        return cls(verdict, None if verdict in ("error", "unusable") else float(verdict == "correct"), detail)

    @classmethod
    def excuse(cls, verdict: GradeVerdict, detail: str) -> "Grade":
        """For a problem that no response could pass (`unusable`), or a grader that was away or too slow."""
        return cls(verdict, None, detail, excused=True)

    @property
    def is_outage(self) -> bool:
        """Whether grading the response again may work."""
        return self.excused and self.verdict != "unusable"


class Grader(Protocol):
    """Turns responses into rewards. Training, evaluation and data validation all grade through this."""

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        """One grade for each response, in order."""
        ...


def graders_of(settings: RewardSettings, problem: Problem) -> list[WeightedGrader]:
    if chosen := settings.graders.get(problem.dataset):
        return _alone(chosen) if isinstance(chosen, str) else chosen
    return _alone(usual_grader(settings, problem.kind, problem.grader))


def grader_name(settings: RewardSettings, problem: Problem) -> str:
    return "+".join(entry.grader for entry in graders_of(settings, problem))


def usual_grader(settings: RewardSettings, kind: str, fitting: str = "") -> str:
    """Where the settings name none. `fitting` is the one that the problem's gold calls for."""
    if kind == "dialogue" and settings.reward_model:
        return "reward-model"
    if kind == "dialogue" and settings.rubric and not fitting:
        return "rubric"
    return "exact" if fitting == "sql" and not settings.database else fitting or GRADER_OF_KIND[kind]


_alone = cache(entries_of)

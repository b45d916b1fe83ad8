"""What a grader is, what a response earns in training and evaluation alike, and which failures are outages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean
from typing import Any, Literal, Protocol

from nudgeflow.config.rewards import RewardSettings, WeightedGrader, entries_of
from nudgeflow.problem import Problem

GradeVerdict = Literal["correct", "wrong", "timeout", "error", "unusable"]
GRADER_OF_KIND = {"math": "math", "code": "code", "dialogue": "reward-model", "general": "exact"}

# Limits count CPU time, so that a busy machine changes no verdict. This many times more may pass on the clock.
CLOCK_FACTOR = 4
# Rewards this close are equal: a sum of parts such as 0.7 + 0.2 + 0.1 misses its mark by rounding.
ROUNDING = 1e-6

Truncation = Literal["zero", "mask", "grade"]

# By name, since a grader may use any client: the standard library, requests, httpx, aiohttp or a provider's own.
TRANSPORT_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "gaierror",
    "URLError",
    "IncompleteRead",
    "Timeout",
    "TransportError",
    "ClientConnectionError",
    "APIConnectionError",
}
BAD_REQUEST = (400, 413, 422)  # the service is there, and refuses this very response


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
        """For a problem that no response could pass (`unusable`), or a grader that was unreachable or too slow."""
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


def as_grade(result: Any) -> Grade:
    """What a grading function returned: a grade, a bool, a number, named parts or None."""
    if isinstance(result, Mapping) and result:
        parts = {str(name): float(score) for name, score in result.items() if name != "reward"}
        if not all(map(math.isfinite, parts.values())):
            raise ValueError(f"each part must be a finite number, unlike {parts!r}")
        whole = result["reward"] if "reward" in result else fmean(as_grade(each).reward or 0 for each in parts.values())
        return replace(as_grade(whole), parts=parts)
    if result is None:
        return Grade.of("unusable")
    reward = result.reward if isinstance(result, Grade) else result
    if reward is not None and not -ROUNDING <= reward <= 1 + ROUNDING:
        raise ValueError(f"a reward must lie between 0 and 1, not {reward!r}")
    if reward is not None:
        reward = 1.0 if reward >= 1 - ROUNDING else max(0.0, round(float(reward), 12))
    if isinstance(result, Grade):
        return replace(result, reward=reward)
    return Grade("correct" if reward == 1 else "wrong", reward)


_entries_of = cache(entries_of)


def graders_of(settings: RewardSettings, problem: Problem) -> list[WeightedGrader]:
    if chosen := settings.graders.get(problem.dataset):
        return _entries_of(chosen) if isinstance(chosen, str) else chosen
    has_reply = problem.kind == "dialogue" and (problem.solution or problem.reply)
    return _entries_of(usual_grader(settings, problem.kind, problem.grader or ("chrf" if has_reply else "")))


def grader_name(settings: RewardSettings, problem: Problem) -> str:
    return "+".join(entry.grader for entry in graders_of(settings, problem))


def usual_grader(settings: RewardSettings, kind: str, fitting: str = "") -> str:
    """The grader of a dataset for which the settings name none. `fitting` is the one that suits its golds."""
    if kind == "dialogue" and settings.reward_model:
        return "reward-model"
    if kind == "dialogue" and settings.rubric and fitting in ("", "chrf"):
        return "rubric"
    return "exact" if fitting == "sql" and not settings.database else fitting or GRADER_OF_KIND[kind]


class Generated(Protocol):
    """A response as a sampler gives it."""

    @property
    def text(self) -> str: ...
    @property
    def truncated(self) -> bool: ...
    @property
    def unfinished_thinking(self) -> bool: ...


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


class GraderOutageError(RuntimeError):
    """A grader was unreachable for too many responses. Unlike a broken one, it may be back for a retry."""


def is_outage(error: BaseException | None) -> bool:
    """Whether a failed connection, a wait or a failing service lies behind the error."""
    while error is not None:
        if (status := _http_status(error)) is not None:
            return status not in BAD_REQUEST
        if any(kind.__name__ in TRANSPORT_ERRORS for kind in type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False


def _http_status(error: Any) -> int | None:
    holders = (error, getattr(error, "response", None))
    found = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)

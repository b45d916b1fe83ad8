"""Grades a final answer against the gold: plain numbers on the spot, the rest in a pool of workers."""

from collections.abc import Sequence

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.answers import extract_answer
from nudgeflow.rewards.arithmetic import compare_plainly, undecorate
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.pool import Pool

AnswerPair = tuple[str, str]  # gold, answer


class MathGrader:
    """The `math` grader: a response is correct when its final answer equals the gold."""

    def __init__(self, settings: RewardSettings) -> None:
        self._pool = Pool("nudgeflow.rewards.algebra:grade_algebra", settings.model_copy(update={"wait_seconds": None}))

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        results = [_grade_plainly(*pair) for pair in zip(problems, responses, strict=True)]
        hard = list(dict.fromkeys(result for result in results if not isinstance(result, Grade)))
        grades = dict(zip(hard, map(_blame_timeout, self._pool.map(hard)), strict=True))
        return [result if isinstance(result, Grade) else grades[result] for result in results]

    def close(self) -> None:
        self._pool.close()


def _blame_timeout(grade: Grade) -> Grade:
    """Algebra waits for no service, so only the answer can have made it slow."""
    return Grade.of("timeout") if grade.verdict == "timeout" else grade


def _grade_plainly(problem: Problem, response: str) -> Grade | AnswerPair:
    gold = undecorate(problem.answer or "")
    if not gold:
        return Grade.excuse("unusable", "no gold answer")
    answer = undecorate(extract_answer(response) or "")
    if not answer:
        return Grade.of("wrong", "no answer found")
    equal = compare_plainly(gold, answer)
    return (gold, answer) if equal is None else Grade.of("correct" if equal else "wrong", answer)

"""The one metric by which checkpoints and stages are chosen, and by which the gate decides."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum
from typing import Literal

from nudgeflow.config.pipeline import EvaluationSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import ROUNDING, grader_name

Values = Sequence[float | None]  # one for each problem; None where the answer could not be graded


@dataclass(frozen=True)
class Metric:
    """An answer's score is its reward or, with a pass mark, whether the reward reaches that."""

    pass_mark: float | None = None
    truncated: Literal["zero", "grade"] = "zero"
    rewards: RewardSettings | None = None  # tells which problems a reward model grades
    max_new_tokens: int | None = None  # by default, a phase is scored within its own limit

    @classmethod
    def of(cls, evaluation: EvaluationSettings, rewards: RewardSettings) -> "Metric":
        return cls(evaluation.pass_mark, evaluation.truncated, rewards, evaluation.max_new_tokens)

    def score(self, reward: float | None) -> float | None:
        if reward is None or self.pass_mark is None:
            return reward
        return float(reward >= self.pass_mark - ROUNDING)

    def scores(
        self, problems: Sequence[Problem], rewards: Mapping[str, Values], rival: Values
    ) -> dict[str, list[float | None]]:
        """By model. A reward model's numbers have no scale, so there a score is a win over the rival, or half one."""
        return {
            model: [
                _win(reward, other) if self.counts_wins(problem) else self.score(reward)
                for problem, reward, other in zip(problems, earned, rival, strict=True)
            ]
            for model, earned in rewards.items()
        }

    def counts_wins(self, problem: Problem) -> bool:
        if self.rewards is None or self.pass_mark is not None:
            return False
        return grader_name(self.rewards, problem) == "reward-model"

    def name(self, problems: Sequence[Problem], scores: Iterable[float | None]) -> str:
        if is_agreement(problems):
            return "agreement"
        if self.pass_mark is not None:
            return "pass rate"
        if any(wins := [self.counts_wins(problem) for problem in problems]):
            return "win rate" if all(wins) else "score"
        return "accuracy" if set(scores) <= {0, 1, None} else "mean reward"


MEAN_REWARD = Metric()


def is_agreement(problems: Iterable[Problem]) -> bool:
    """Whether a score on these is one against a teacher's answers, which may be wrong."""
    return any(problem.model_labelled == "gold" for problem in problems)


def same_rows(scores: Mapping[str, Values]) -> dict[str, list[float | None]]:
    """A problem for which one model has no score is left out for all."""
    complete = [None not in row for row in zip(*scores.values(), strict=True)]
    return {
        model: [score if kept else None for score, kept in zip(values, complete, strict=True)]
        for model, values in scores.items()
    }


def best_of(scores: Mapping[str, Values]) -> str:
    """The best of models that are scored on the same problems. Of equal ones the later wins."""
    totals = {model: fsum(filter(None, values)) for model, values in scores.items()}
    return [model for model, total in totals.items() if total >= max(totals.values()) - ROUNDING][-1]


def _win(reward: float | None, rival: float | None) -> float | None:
    if reward is None or rival is None:
        return None
    return 0.5 if reward == rival else float(reward > rival)

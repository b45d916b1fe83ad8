"""An engine, a grader and a judge whose work is divided among the ranks. Explorers need not know."""

from collections.abc import Sequence
from dataclasses import dataclass

from nudgeflow.explore.judges import Case, Judge, Verdict
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader
from nudgeflow.sampling.base import Completion, Engine, Request, Weights


class SharedEngine:
    def __init__(self, engine: Engine, world: World) -> None:
        self.engine, self.world, self.exact = engine, world, engine.exact

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        return self.world.share(lambda own: self.engine.generate(own, temperature), requests)

    def load_weights(self, policy: Weights) -> None:
        self.engine.load_weights(policy)

    def rest(self) -> None:
        self.engine.rest()

    def close(self) -> None:
        self.engine.close()


@dataclass
class SharedGrader:
    grader: Grader
    world: World

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return self.world.share(
            lambda own: self.grader.grade([problems[index] for index in own], [responses[index] for index in own]),
            range(len(problems)),
        )


@dataclass
class SharedJudge:
    judge: Judge
    world: World

    def review(self, cases: Sequence[Case]) -> list[Verdict]:
        return self.world.share(self.judge.review, cases)

"""The environment of one turn: the problem is the observation, and a grader rewards the answer."""

from dataclasses import dataclass
from functools import cache

from nudgeflow.envs.base import Action, EnvFactory, Step
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader
from nudgeflow.system.batching import Batched


@dataclass
class GradedAnswer:
    prompt: Batched[Problem, Tokens]
    grade: Batched[tuple[Problem, str], Grade]

    async def reset(self, problem: Problem, seed: int) -> Tokens:
        self.problem = problem
        return await self.prompt(problem)

    async def step(self, action: Action) -> Step:
        return Step(await self.grade((self.problem, action.text)))


def in_batches(grader: Grader) -> Batched[tuple[Problem, str], Grade]:
    def grade_all(answers: list[tuple[Problem, str]]) -> list[Grade]:
        return grader.grade([problem for problem, _ in answers], [text for _, text in answers])

    return Batched(grade_all, order=3)


def graded_answers(grader: Grader) -> EnvFactory:
    """Its episodes share their calls of the tokenizer, and of the grader, which waits until all have answered."""

    @cache
    def prompt(chat: Chat) -> Batched[Problem, Tokens]:
        return Batched(chat.prompts_of, key=id)

    grade = in_batches(grader)
    return lambda chat: GradedAnswer(prompt(chat), grade)

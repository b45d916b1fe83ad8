"""The interface of an environment, and the simplest one: a single graded answer. Both sides speak in token ids."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader
from nudgeflow.system.batching import Batched

if TYPE_CHECKING:  # the fork server of tools imports this package, and must not import torch
    from nudgeflow.models.chat import Chat, Tokens
    from nudgeflow.models.frame import Frame


class Observation(NamedTuple):
    """With an image, for an action policy. Any other observation is its ids alone."""

    tokens: Tokens
    frame: Frame | None = None


@dataclass(frozen=True)
class Action:
    tokens: Tokens  # as sampled, with the stop token
    text: str


@dataclass(frozen=True)
class Step:
    """An environment's answer to an action. An episode's reward is the sum over its steps."""

    grade: Grade
    observation: Tokens | Observation | None = None  # all that the policy sees in the next turn; None ends the episode
    truncated: bool = False  # it ends at a limit, and not because the task is over
    feedback: str = ""  # what the observation adds, as text for a judge and for the report
    ended: bool = False  # the task is over, though there is a last observation to show


class Env(Protocol):
    """Each episode has one of its own. Episodes run side by side, so it may await whatever it needs.

    If it has a `close()`, that is called when the episode ends, however it ends.
    """

    async def reset(self, problem: Problem, seed: int) -> Tokens | Observation:
        """The first observation. The episodes of one group get the same seed."""
        ...

    async def step(self, action: Action) -> Step: ...


# Such as a class whose constructor takes the policy's `Chat`. Its `concurrency`, if any, caps the episodes at a time.
EnvFactory = Callable[["Chat"], Env]


@dataclass
class GradedAnswer:
    prompt: Batched[Problem, Tokens]
    grade: Batched[tuple[Problem, str], Grade]
    chat: Chat

    async def reset(self, problem: Problem, seed: int) -> Tokens:
        self.problem, self.shown = problem, await self.prompt(problem)
        return self.shown

    async def step(self, action: Action) -> Step:
        may_call = self.problem.tools and self.problem.kind == "dialogue"
        return Step(await self.grade((self.problem, self._with_json_calls(action) if may_call else action.text)))

    def _with_json_calls(self, action: Action) -> str:
        """Graders read calls as JSON. A model that writes them in another form has them added as that."""
        from nudgeflow.models.tool_calls import tool_calls_of
        from nudgeflow.rewards.calls import find_calls, with_calls

        if not find_calls(action.text):
            with suppress(ValueError, InputError):  # the call is malformed, or the model's form is not known
                turn = tool_calls_of(self.chat).read(self.shown, action.tokens)
                return with_calls(action.text, turn.get("tool_calls", ()))
        return action.text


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
    return lambda chat: GradedAnswer(prompt(chat), grade, chat)

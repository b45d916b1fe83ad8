"""What every environment offers. Observations and actions are token ids, so sampled text is never encoded again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade


@dataclass(frozen=True)
class Action:
    tokens: Tokens  # as sampled, with the stop token
    text: str


@dataclass(frozen=True)
class Step:
    """An environment's answer to an action. An episode's reward is the sum over its steps."""

    grade: Grade
    observation: Tokens | None = None  # all that the policy sees in the next turn; None ends the episode
    truncated: bool = False  # it ends at a limit, and not because the task is over


class Env(Protocol):
    """Each episode has one of its own. Episodes run side by side, so it may await whatever it needs."""

    async def reset(self, problem: Problem, seed: int) -> Tokens:
        """The first observation. The episodes of one group get the same seed."""
        ...

    async def step(self, action: Action) -> Step: ...


EnvFactory = Callable[[Chat], Env]  # such as a class whose constructor takes the policy's `Chat`

"""Plain exploration: every rollout is sampled from the prompt. The other explorers build on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nudgeflow.config.training import Phase
from nudgeflow.explore.rollout import Group, Rollout
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.sampling.base import Engine


class Explorer:
    def __init__(self, phase: Phase, engine: Engine, chat: Chat) -> None:
        self.phase, self.engine, self.chat = phase, engine, chat
        self.state: dict[str, Any] = {}  # all that outlives a step, as JSON; checkpoints save it

    def roll_out(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[Group]:
        groups = self.new_groups(problems, step)
        self.sample([rollout for group in groups for rollout in group], rng)
        return groups

    def observe(self, groups: Sequence[Group], step: int, rng: np.random.Generator) -> dict[str, float]:
        """Learn from a step's graded rollouts, before the weights change. Returns metrics."""
        return {}

    def hand_over(self, output: Path) -> None:
        """Write what the next phase may use."""

    def new_groups(self, problems: Sequence[Problem], step: int, assisted: int = 0) -> list[Group]:
        size, groups = self.phase.group_size, []
        for problem, prompt in zip(problems, self.chat.prompts([each.messages for each in problems]), strict=True):
            limit = self.chat.room(len(prompt), self.phase.max_new_tokens)
            groups.append([Rollout(problem, prompt, limit, step, index >= size - assisted) for index in range(size)])
        return groups

    def sample(self, rollouts: Sequence[Rollout], rng: np.random.Generator, at_most: int | None = None) -> None:
        """Let the policy continue those that have room."""
        live = [rollout for rollout in rollouts if rollout.room]
        requests = [rollout.request(int(rng.integers(2**62)), at_most) for rollout in live]
        for rollout, completion in zip(live, self.engine.generate(requests, self.phase.temperature), strict=True):
            rollout.extend(completion)

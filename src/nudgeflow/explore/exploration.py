"""Plain exploration: the policy acts alone in every episode. The other kinds build on it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nudgeflow.config.training import Phase
from nudgeflow.explore.collector import PlannedEpisode
from nudgeflow.explore.episode import Episode, Group, Turn
from nudgeflow.problem import Problem


class Exploration:
    """Plans a step's episodes, and learns from them afterwards. Its state never changes while they run."""

    needs_values = False  # whether `store` reads the critic's

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self.state: dict[str, Any] = {}  # all that outlives a step, as JSON; checkpoints save it

    def plan(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[list[PlannedEpisode]]:
        """A group of attempts for each problem."""
        return [[PlannedEpisode(problem)] * self.phase.group_size for problem in problems]

    def follow_up(self, groups: Sequence[Group], rng: np.random.Generator) -> dict[int, list[Turn]]:
        """By a group's place, the first turns of the episodes that get another try through `retry`."""
        return {}

    def retry(self, problem: Problem, failed: Turn) -> PlannedEpisode:
        raise NotImplementedError

    def observe(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        """Learn from all of a step's episodes. Returns metrics."""
        return {}

    def candidates(self, groups: Sequence[Group], step: int) -> list[Group]:
        """The episodes that `store` may keep a part of."""
        return []

    def store(
        self, candidates: Sequence[Group], values: Mapping[Episode, Tensor], rng: np.random.Generator
    ) -> dict[str, float]:
        return {}

    def save_output(self, output: Path) -> None:
        """Write what the next phase may use."""

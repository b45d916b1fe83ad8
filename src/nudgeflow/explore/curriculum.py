"""Spends fewer rollouts on problems that the policy always solves, or never does."""

from collections.abc import Sequence

import numpy as np

from nudgeflow.explore.episode import Group, graded, rewards_differ
from nudgeflow.explore.stream import Stream
from nudgeflow.problem import Problem


class Curriculum:
    def __init__(self, skip_chance: float) -> None:
        self.skip_chance = skip_chance
        self.is_varied: dict[str, bool] = {}  # of each problem's last group; checkpoints save it

    def take(self, stream: Stream, count: int) -> list[Problem]:
        chosen: list[Problem] = []
        while len(chosen) < count:
            [problem] = stream.take(1)
            if self.is_varied.get(problem.id, True) or self._draw(stream) >= self.skip_chance:
                chosen.append(problem)
        return chosen

    def outcomes(self, groups: Sequence[Group]) -> dict[str, bool]:
        """What `is_varied` is to be updated with. A replayed group says nothing about the whole problem."""
        fresh = [group for group in graded(groups) if len(group) > 1 and not group[0].replayed]
        return {group[0].problem.id: rewards_differ(group) for group in fresh} if self.skip_chance else {}

    def _draw(self, stream: Stream) -> float:
        return np.random.default_rng([stream.seed, sum(stream.taken.values()), 1]).random()

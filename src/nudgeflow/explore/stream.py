"""The seeded order in which problems are drawn, and a curriculum that skips some."""

from collections.abc import Mapping, Sequence

import numpy as np

from nudgeflow.explore.episode import Group, graded, rewards_differ
from nudgeflow.problem import Problem


class Stream:
    """Shuffled epochs. With weights, each dataset runs through its own, and is drawn in proportion to its weight."""

    def __init__(self, problems: Sequence[Problem], seed: int, weights: Mapping[str, float] | None = None) -> None:
        self.pools: dict[str, list[Problem]] = {}
        for problem in problems:
            self.pools.setdefault(problem.dataset if weights else "", []).append(problem)
        self.weights = {name: (weights or {}).get(name, 1.0) for name in self.pools}
        self.seed = seed
        self.taken = dict.fromkeys(self.pools, 0)  # the position, which checkpoints save
        self._orders: dict[str, tuple[int, np.ndarray]] = {}

    def take(self, count: int) -> list[Problem]:
        return [self._next() for _ in range(count)]

    def _next(self) -> Problem:
        name = min(self.pools, key=lambda name: (self.taken[name] + 0.5) / self.weights[name])  # furthest behind
        pool = self.pools[name]
        epoch, offset = divmod(self.taken[name], len(pool))
        if name not in self._orders or self._orders[name][0] != epoch:
            self._orders[name] = epoch, np.random.default_rng([self.seed, epoch]).permutation(len(pool))
        self.taken[name] += 1
        return pool[self._orders[name][1][offset]]


class Curriculum:
    """Spends fewer rollouts on problems that the policy always solves, or never does."""

    def __init__(self, skip_chance: float) -> None:
        self.skip_chance = skip_chance
        self.is_varied: dict[str, bool] = {}  # by problem, whether the rewards of its last group differed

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

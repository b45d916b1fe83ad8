"""The order in which problems are met: a pure function of the seed and of how many have been taken."""

from collections.abc import Mapping, Sequence

import numpy as np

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

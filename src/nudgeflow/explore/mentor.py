"""MENTOR's rollouts: part of each group is sampled from a mixture of policy and teacher."""

from collections.abc import Callable, Sequence

import numpy as np

from nudgeflow.config.parts import MentorExplore
from nudgeflow.config.training import Phase
from nudgeflow.explore.metrics import rescue_metrics
from nudgeflow.explore.plain import Explorer
from nudgeflow.explore.rollout import Group, Source
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.sampling.base import Completion, Engine, Request

Mixer = Callable[[Sequence[Request], float, float], tuple[list[Completion], list[float]]]


class MentorExplorer(Explorer):
    def __init__(self, phase: Phase, engine: Engine, chat: Chat, settings: MentorExplore, mix: Mixer) -> None:
        """`mix` is `MixtureEngine.generate_mixed`."""
        super().__init__(phase, engine, chat)
        self.settings, self.mix = settings, mix
        self.state = {"threshold": 999.0}  # no entropy has been seen, so the teacher is all but silent
        self.entropies: list[float] = []

    def roll_out(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[Group]:
        groups = self.new_groups(problems, step, self.settings.mixed_count(self.phase.group_size))
        self.sample([rollout for group in groups for rollout in group if not rollout.assisted], rng)
        mixed = [rollout for group in groups for rollout in group if rollout.assisted]
        requests = [rollout.request(int(rng.integers(2**62))) for rollout in mixed]
        completions, self.entropies = self.mix(requests, self.phase.temperature, self.state["threshold"])
        for rollout, completion in zip(mixed, completions, strict=True):
            rollout.extend(completion, Source.MIXTURE)
        return groups

    def observe(self, groups: Sequence[Group], step: int, rng: np.random.Generator) -> dict[str, float]:
        metrics = rescue_metrics(groups) | {"entropy_threshold": self.state["threshold"]}
        if self.entropies:
            quantile = float(np.quantile(self.entropies, self.settings.entropy_quantile))
            self.state["threshold"] = max(quantile, self.settings.entropy_floor)
        return metrics

"""MENTOR's episodes: part of each group is sampled from a mixture of policy and teacher."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nudgeflow.config.parts import MentorExplore
from nudgeflow.config.training import Phase
from nudgeflow.explore.collector import Continue, PlannedEpisode
from nudgeflow.explore.episode import Group, Turn, graded
from nudgeflow.explore.exploration import Exploration
from nudgeflow.explore.metrics import rescue_metrics
from nudgeflow.models.sample import Author
from nudgeflow.problem import Problem
from nudgeflow.sampling.base import Completion, Request
from nudgeflow.system.batching import Batched

Mixer = Callable[[Sequence[Request], float, float], tuple[list[Completion], list[float]]]


class Mentor(Exploration):
    def __init__(self, phase: Phase, settings: MentorExplore, mix: Mixer) -> None:
        """`mix` is `MixtureEngine.generate_mixed`."""
        super().__init__(phase)
        self.settings, self.mix = settings, mix
        self.state = {"threshold": 999.0}  # no entropy has been seen, so the teacher is all but silent
        self._sample_mixed = Batched(self._sample_all, order=2)

    def plan(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[list[PlannedEpisode]]:
        mixed = self.settings.mixed_count(self.phase.group_size)
        controls = self.phase.group_size - mixed
        return [
            [PlannedEpisode(each)] * controls + [PlannedEpisode(each, self._act_mixed, True)] * mixed
            for each in problems
        ]

    async def _act_mixed(self, turn: Turn, write: Continue) -> Turn:
        completion, entropies = await self._sample_mixed(turn.request())
        return replace(turn.extend(completion, Author.MIXTURE), entropies=entropies)

    def _sample_all(self, requests: list[Request]) -> list[tuple[Completion, list[float]]]:
        completions, entropies = self.mix(requests, self.phase.temperature, self.state["threshold"])
        # Only the quantile over a step is used, so the first turn carries the entropies of its whole batch.
        return [(completion, [] if index else entropies) for index, completion in enumerate(completions)]

    def observe(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        metrics = rescue_metrics(graded(groups)) | {"entropy_threshold": self.state["threshold"]}
        if entropies := [
            entropy for group in groups for each in group for turn in each.turns for entropy in turn.entropies
        ]:
            quantile = float(np.quantile(entropies, self.settings.entropy_quantile))
            self.state["threshold"] = max(quantile, self.settings.entropy_floor)
        return metrics

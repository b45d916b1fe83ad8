"""Spends one batch of samples on its optimiser steps, and checks that the sampler's weights were current."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nudgeflow.config.training import Phase
from nudgeflow.errors import FatalError
from nudgeflow.explore.metrics import means
from nudgeflow.models.sample import Sample
from nudgeflow.training.job import Metrics
from nudgeflow.training.learner import Learner
from nudgeflow.training.objective import Objective
from nudgeflow.training.team import Team


class Update(NamedTuple):
    samples: list[Sample]
    useful: list[Sample]  # those that give a gradient


class Updater:
    """Splits a step's samples into updates. Each update's ratios are against the weights before the first."""

    def __init__(
        self, phase: Phase, learner: Learner, objective: Objective, exact_sampler: bool, team: Team | None = None
    ) -> None:
        self.phase, self.learner, self.objective = phase, learner, objective
        self.exact_sampler = exact_sampler and not phase.max_staleness
        self.team = team or Team(learner, objective)

    def optimise(self, groups: Sequence[list[Sample]], step: int, probe: Sample) -> Metrics:
        """`probe` measures the sampler's gap when no sample is trained on."""
        return self.team.lead(lambda: self._optimise(groups, step, probe))

    def _optimise(self, groups: Sequence[list[Sample]], step: int, probe: Sample) -> Metrics:
        self.team.begin(step)
        updates = self._with_old_logprobs(self._split(groups))
        # Later updates see changed weights, so only the first can measure the gap.
        gap = None if updates and updates[0].useful else self._gap(probe)
        results = [result for update in updates if (result := self.team.update(*update, step))]
        gap = results[0].get("sampler_gap", 0.0) if gap is None else gap
        if gap > self.phase.max_sampler_gap:
            threshold = self.learner.policy.network.length_threshold
            crossed = any(len(each.tokens) > threshold for group in groups for each in group)
            raise FatalError(
                f"At step {step + 1}, sampler and trainer differ by {gap:.3f} a token in log-probability "
                f"(max_sampler_gap is {self.phase.max_sampler_gap}). The sampler's weights are stale, or it runs "
                "another model or precision."
                + " With max_staleness, a step may also move them too far: lower the learning rate."
                * self.phase.max_staleness
                + (
                    f" Or keep sequences within {threshold} tokens, past which this model rescales positions."
                    if crossed
                    else ""
                )
            )
        names = sorted({name for result in results for name in result})
        metrics = means(**{name: [result[name] for result in results if name in result] for name in names})
        if self.objective.guided:
            metrics["guidance_coefficient"] = self.objective.guidance.coefficient
        trained = sum(len(update.useful) for update in updates)
        return metrics | {"sampler_gap": gap, "updates": len(results), "trained_rollouts": trained}

    def _split(self, groups: Sequence[list[Sample]]) -> list[Update]:
        updates: list[Update] = []
        for indices in np.array_split(range(len(groups)), self.phase.updates_per_step):
            samples = [sample for index in indices for sample in groups[index]]
            useful = [each for each in samples if self.objective.gives_gradient(each, first_update=not updates)]
            if useful or (samples and self.objective.guidance.coefficient):
                updates.append(Update(samples, useful))
        return updates

    def _with_old_logprobs(self, updates: list[Update]) -> list[Update]:
        """A forward pass is spent only where neither the sampler nor the first update's own pass can tell."""
        phase = self.phase  # stale rollouts are anchored at today's weights, and `mismatch` weighs the rest
        use_sampler = phase.old_logprobs == "sampler" and phase.mismatch != "icepop" and not phase.max_staleness
        old, unknown = {}, []
        for order, update in enumerate(updates):
            for sample in update.useful:
                if not sample.corrected and (use_sampler or (order and self.exact_sampler)):
                    old[sample] = sample.sampled_T
                elif order and sample.old_T is None:
                    unknown.append(sample)
        old |= zip(unknown, self.team.logprobs(unknown), strict=True)
        return [
            Update(samples, [replace(sample, old_T=old.get(sample, sample.old_T)) for sample in useful])
            for samples, useful in updates
        ]

    def _gap(self, sample: Sample) -> float:
        [logprobs_T] = self.team.logprobs([sample])
        gap = (logprobs_T - sample.sampled_T).abs().nanmean().item()
        return 0.0 if math.isnan(gap) else gap

"""Spends one batch of examples on its optimiser steps, and checks that the sampler's weights were current."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nudgeflow.config.training import Phase
from nudgeflow.explore.metrics import means
from nudgeflow.system.errors import FatalError
from nudgeflow.training.credit import Example
from nudgeflow.training.job import Metrics
from nudgeflow.training.learner import Learner
from nudgeflow.training.objective import Objective


class Update(NamedTuple):
    examples: list[Example]
    useful: list[Example]  # those that give a gradient


class Updater:
    def __init__(self, phase: Phase, learner: Learner, objective: Objective, exact_sampler: bool) -> None:
        self.phase, self.learner, self.objective, self.exact_sampler = phase, learner, objective, exact_sampler

    def optimise(self, groups: Sequence[list[Example]], step: int, probe: Example) -> Metrics:
        """`probe` measures the sampler's gap when no example is trained on."""
        self.objective.begin(step)
        updates = self._split(groups)
        self._set_old_logprobs(updates)
        # Later updates see changed weights, so only the first can measure the gap.
        gap = None if updates and updates[0].useful else self._gap(probe)
        results = [
            self.learner.update(terms, step, self.phase.log_update_norm)
            for update in updates
            if (terms := self.objective.terms(update.examples, update.useful))
        ]
        gap = results[0].get("sampler_gap", 0.0) if gap is None else gap
        if gap > self.phase.max_sampler_gap:
            threshold = self.learner.policy.network.length_threshold
            crossed = any(len(each.span.tokens) > threshold for group in groups for each in group)
            raise FatalError(
                f"At step {step + 1}, sampler and trainer differ by {gap:.3f} a token in log-probability "
                f"(max_sampler_gap is {self.phase.max_sampler_gap}). The sampler's weights are stale, or it runs "
                "another model or precision."
                + (
                    f" Or keep sequences within {threshold} tokens, past which this model rescales positions."
                    if crossed
                    else ""
                )
            )
        names = sorted({name for result in results for name in result})
        metrics = means(**{name: [result[name] for result in results if name in result] for name in names})
        if self.phase.guidance.kind != "none":
            metrics["guidance_coefficient"] = self.objective.coefficient
        trained = sum(len(update.useful) for update in updates)
        return _entropy(groups) | metrics | {"sampler_gap": gap, "updates": len(results), "trained_rollouts": trained}

    def _split(self, groups: Sequence[list[Example]]) -> list[Update]:
        updates: list[Update] = []
        for indices in np.array_split(range(len(groups)), self.phase.updates_per_step):
            examples = [example for index in indices for example in groups[index]]
            useful = [each for each in examples if self.objective.gives_gradient(each, first_update=not updates)]
            if useful or (examples and self.objective.coefficient):
                updates.append(Update(examples, useful))
        return updates

    def _set_old_logprobs(self, updates: list[Update]) -> None:
        """A forward pass is spent only where neither the sampler nor the first update's own pass can tell."""
        use_sampler = self.phase.old_logprobs == "sampler" and self.phase.mismatch != "icepop"
        unknown = []
        for order, update in enumerate(updates):
            for example in update.useful:
                if not example.corrected and (use_sampler or (order and self.exact_sampler)):
                    example.old_T = example.sampled_T
                elif order and example.old_T is None:
                    unknown.append(example)
        scores = self.learner.score(self.learner.policy, [each.span for each in unknown], self.phase.temperature)
        for example, (logprobs_T, _) in zip(unknown, scores, strict=True):
            example.old_T = logprobs_T

    def _gap(self, example: Example) -> float:
        [(logprobs_T, _)] = self.learner.score(self.learner.policy, [example.span], self.phase.temperature)
        gap = (logprobs_T - example.sampled_T).abs().nanmean().item()
        return 0.0 if math.isnan(gap) else gap


def _entropy(groups: Sequence[list[Example]]) -> Metrics:
    """The mean negative log-probability of the policy's own samples estimates its entropy, with no forward pass."""
    unaided = [example.sampled_T for group in groups for example in group if not example.rollout.assisted]
    entropy = -torch.cat(unaided).nanmean().item() if unaided else math.nan
    return {} if math.isnan(entropy) else {"entropy": entropy}

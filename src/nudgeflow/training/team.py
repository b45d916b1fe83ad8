"""Rank 0 runs the algorithm. It sends each rank only the samples that it is to work on, balanced by tokens."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from nudgeflow.algorithms.base import Batch, Estimate
from nudgeflow.algorithms.critic import Critic, value_targets
from nudgeflow.explore.episode import Episode
from nudgeflow.models.sample import Sample
from nudgeflow.objectives import Totals
from nudgeflow.training.job import Metrics
from nudgeflow.training.learner import Learner, Share, by_episode
from nudgeflow.training.objective import Objective

Result = TypeVar("Result")


class Team:
    """All ranks call `lead`. Inside it, rank 0 calls the other public methods, and all ranks do the private ones."""

    def __init__(self, learner: Learner, objective: Objective, critic: Critic | None = None) -> None:
        self.learner, self.objective, self.critic = learner, objective, critic
        self.phase, self.world = objective.phase, learner.world
        self._leading = False
        self._features: list[Tensor] = []  # of this rank's samples in the last estimate

    def lead(self, work: Callable[[], Result]) -> Result:
        """Rank 0 runs `work`, and every rank returns its result."""
        if self._leading:
            return work()
        if not self.world.is_main:
            while (order := self.world.scatter([]))[0]:
                self._obey(*order)
            result: Result = order[1]
            return result
        self._leading = True
        try:
            result = work()
        finally:
            self._leading = False
        self.world.scatter([(None, result)] * self.world.size)
        return result

    def begin(self, step: int) -> None:
        self._order("_begin", [(step,)] * self.world.size)

    def update(self, everything: Sequence[Sample], useful: Sequence[Sample], step: int) -> Metrics | None:
        """None if there was nothing to train on."""
        totals = self.objective.totals(everything)
        metrics: Metrics | None = self._order("_update", [(share, totals, step) for share in self._shares(useful)])[0]
        return metrics

    def logprobs(self, samples: Sequence[Sample], of_teacher: bool = False) -> list[Tensor]:
        parts = self._order("_logprobs", [(share, of_teacher) for share in self._shares(samples)])
        return [each for part in parts for each in part]

    def estimate(self, episodes: Sequence[Episode]) -> dict[Episode, Estimate]:
        """With several ranks the features stay where they were computed, and the estimates have none."""
        samples = [sample for episode in episodes for sample in episode.samples]
        parts = self._order("_estimate", [(share,) for share in self._shares(samples)])
        return by_episode(episodes, [row for part in parts for row in part])

    def fit_critic(self, batch: Batch) -> Metrics:
        """The last estimate must be this batch's."""
        assert self.critic
        shares = self._shares([sample for episode in batch.episodes for sample in episode.samples])
        sizes = [sum(len(share.samples[index]) for index in share.own or ()) for share in shares]
        old_S, targets_S = value_targets(batch, self.phase.discounts)
        parts = zip(old_S.split(sizes), targets_S.split(sizes), strict=True)
        self._order("_fit_critic", [(old.clone(), targets.clone(), len(old_S)) for old, targets in parts])
        return self.critic.metrics(old_S, targets_S)

    def _shares(self, samples: Sequence[Sample]) -> list[Share]:
        stand_in = sorted(samples, key=lambda sample: len(sample.tokens))[:1]
        runs = self.world.balance([len(sample.tokens) for sample in samples])
        return [Share([samples[index] for index in run] or stand_in, range(len(run))) for run in runs]

    def _order(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self._obey(*self.world.scatter([(method, each) for each in arguments]))

    def _obey(self, method: str, arguments: tuple[Any, ...]) -> list[Any]:
        return self.world.to_main(getattr(self, method)(*arguments))

    def _begin(self, step: int) -> None:
        self.objective.begin(step)

    def _update(self, share: Share, totals: Totals, step: int) -> Metrics | None:
        terms = self.objective.terms_of(share, totals)
        return self.learner.update(terms, step, self.phase.log_update_norm) if terms else None

    def _logprobs(self, share: Share, of_teacher: bool) -> list[Tensor]:
        model = self.objective.loss.teacher if of_teacher else self.learner.policy
        assert model
        found = self.learner.score_own(model, share, self.phase.temperature)
        return [found[index][0] for index in sorted(found)]

    def _estimate(self, share: Share) -> list[tuple[Tensor, Tensor, Tensor]]:
        found = self.learner.score_own(self.learner.policy, share, self.phase.temperature, features=True)
        scores = [found[index] for index in sorted(found)]
        if self.critic is None:  # the policy's own value head gave them
            return [(logprobs_T, values_T1[:, :0], values_T1[:, 0]) for logprobs_T, values_T1 in scores]
        self._features = [features_TH for _, features_TH in scores]
        return [
            (logprobs_T, features_TH if self.world.size == 1 else torch.empty(len(logprobs_T), 0), values_T)
            for (logprobs_T, features_TH), values_T in zip(scores, self.critic.values(self._features), strict=True)
        ]

    def _fit_critic(self, old_values_S: Tensor, targets_S: Tensor, total: int) -> None:
        assert self.critic
        self.critic.learn_share(self._features, old_values_S, targets_S, total, self.world)
        self._features = []

"""Runs a model on samples: scatters them over the ranks, splits them by token budget, and accumulates the gradient."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nudgeflow.config.model import ComputeSettings
from nudgeflow.config.training import OptimiserSettings
from nudgeflow.errors import InputError
from nudgeflow.models.optimiser import ScheduledAdamW
from nudgeflow.models.prefix_tree import split_by_budget
from nudgeflow.models.sample import Sample
from nudgeflow.models.scorer import Scorer
from nudgeflow.objectives import LossOutput
from nudgeflow.training.job import Metrics
from nudgeflow.training.policy import Policy

log = logging.getLogger(__name__)


class Shard(NamedTuple):
    """One rank's part of some samples."""

    samples: list[Sample]
    # Each pass of a sharded model is a collective, so a rank that has run out of samples runs this one, with no weight.
    # It is empty if no rank has any samples.
    padding: list[Sample]
    together: int = 1  # the samples come in runs of so many, and a forward pass takes each run whole


class Term(NamedTuple):
    """A part of an optimiser step's loss. `loss` gives one micro-batch's share of it."""

    shard: Shard
    loss: Callable[[list[Sample]], LossOutput]


class Learner(ScheduledAdamW):
    """Every rank must call each method. Where a method takes samples, only rank 0's are read."""

    def __init__(self, policy: Policy, settings: OptimiserSettings, compute: ComputeSettings, steps: int) -> None:
        super().__init__(policy.trainable(), settings, steps)
        self.policy, self.world = policy, policy.world
        self.budget = compute.budget_on(policy.hardware.device.type)

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def scatter(self, samples: Sequence[Sample], together: int = 1) -> Shard:
        """Each rank gets neighbouring samples, and about as many tokens as the others."""
        runs = [list(samples[start : start + together]) for start in range(0, len(samples), together)]
        shortest = min(runs, key=_tokens, default=[])
        ranks = self.world.balance(list(map(_tokens, runs)))
        return self.world.scatter([Shard([each for i in own for each in runs[i]], shortest, together) for own in ranks])

    def imitation(self, samples: Sequence[Sample], weight: float = 1.0) -> Term:
        """The mean negative log-likelihood of the trained tokens."""
        tokens = self.world.from_main(sum(map(len, samples)))

        def loss(micro_batch: list[Sample]) -> LossOutput:
            nll_S = -self.policy(micro_batch, 1.0).logprobs_S
            return LossOutput(weight * nll_S.sum() / tokens, {"imitation_loss": nll_S})

        return Term(self.scatter(samples), loss)

    def update(self, terms: Sequence[Term], step: int, measure: bool = False) -> Metrics:
        """One optimiser step on the sum of the terms."""
        while True:
            try:
                metrics = self.accumulate(terms)
                break
            except torch.OutOfMemoryError as error:
                self._halve_budget([term.shard for term in terms], error)
        return metrics | self.apply_gradient(step, metrics["loss"], measure)

    def accumulate(self, terms: Sequence[Term]) -> Metrics:
        """Leave the step's gradient in the parameters."""
        self.optimiser.zero_grad()
        losses, values = [], defaultdict(list)
        for shard, loss in terms:
            for indices in self._micro_batches(shard, self.policy):
                output = loss([shard.samples[index] for index in indices] or shard.padding)
                (output.loss * (self.world.size if indices else 0)).backward()  # FSDP averages over the ranks
                if indices:
                    losses.append(output.loss.detach())
                    for name, each in output.metrics.items():
                        values[name].append(each.detach().float().flatten())
        sums = {name: (float(torch.cat(parts).sum()), sum(map(len, parts))) for name, parts in values.items()}
        return _pooled_means(self.world.gather(sums)) | {"loss": sum(self.world.gather(float(sum(losses))))}

    def logprobs(self, model: Scorer, samples: Sequence[Sample], temperature: float) -> list[Tensor]:
        """The log-probabilities of each sample's trained tokens. Only rank 0 gets them."""
        scores = self.score(model, self.scatter(samples), temperature)
        return self.world.concatenate([logprobs_T for logprobs_T, _ in scores])

    def score(
        self, model: Scorer, shard: Shard, temperature: float, features: bool = False
    ) -> list[tuple[Tensor, Tensor]]:
        """The log-probabilities and, if asked, the features of each of this rank's samples, on the CPU."""
        while True:
            try:
                found = dict(self._scores(model, shard, temperature, features))
                return [found[index] for index in range(len(shard.samples))]
            except torch.OutOfMemoryError as error:
                self._halve_budget([shard], error)

    @torch.no_grad()
    def _scores(
        self, model: Scorer, shard: Shard, temperature: float, features: bool
    ) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
        for indices in self._micro_batches(shard, model):
            samples = [shard.samples[index] for index in indices] or shard.padding
            scores, lengths = model(samples, temperature, features=features), list(map(len, samples))
            rows = scores.features_SH if features else torch.empty(sum(lengths), 0)
            for index, *pair in zip(indices, scores.logprobs_S.split(lengths), rows.split(lengths), strict=False):
                yield index, (pair[0].to("cpu", copy=True), pair[1].to("cpu", copy=True))

    def _micro_batches(self, shard: Shard, model: Scorer) -> list[list[int]]:
        """The indices of each forward pass's samples, padded with empty lists to the same number on every rank."""
        network = model.network
        shared, alone_above = network.takes_trees, network.length_threshold
        batches = split_by_budget(
            shard.samples, self.budget, shared=shared, alone_above=alone_above, together=shard.together
        )
        return batches + [[]] * (max(self.world.gather(len(batches))) - len(batches))

    def _halve_budget(self, shards: Sequence[Shard], error: Exception) -> None:
        if self.world.sharded:
            raise error  # the other ranks are inside a collective, so the attempt cannot go on
        if self.budget <= min(len(sample.tokens) for shard in shards for sample in shard.samples):
            raise InputError(
                "One sequence does not fit in memory. Set compute.activation_checkpointing, use model.lora, "
                "or lower max_new_tokens or compute.engine.memory_share."
            ) from error
        self.budget //= 2
        log.warning("Out of memory: repeating the pass with a token budget of %d.", self.budget)


def _tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.tokens) for sample in samples)


def _pooled_means(ranks: list[dict[str, tuple[float, int]]]) -> Metrics:
    """From each rank's sum and count of a metric's values, their mean over all ranks."""
    totals: Metrics = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for sums in ranks:
        for name, (total, count) in sums.items():
            totals[name] += total
            counts[name] += count
    return {name: totals[name] / count for name, count in counts.items() if count}

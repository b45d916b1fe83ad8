"""Takes optimiser steps on any terms: splits them by token budget and rank, accumulates, clips and steps."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from nudgeflow.algorithms.base import Estimate
from nudgeflow.algorithms.critic import Critic
from nudgeflow.config.model import ComputeSettings
from nudgeflow.config.training import OptimiserSettings
from nudgeflow.errors import InputError
from nudgeflow.explore.episode import Episode
from nudgeflow.models.optimiser import ScheduledAdamW
from nudgeflow.models.prefix_tree import split_by_budget
from nudgeflow.models.sample import Sample
from nudgeflow.models.scorer import Scorer
from nudgeflow.objectives import LossOutput
from nudgeflow.training.job import Metrics
from nudgeflow.training.policy import Policy

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Share(NamedTuple):
    """Samples, and which of them are this rank's work. A rank with none still needs one, to run in step."""

    samples: Sequence[Sample]
    own: Sequence[int] | None  # None where all ranks have all the samples, and divide them


@dataclass(frozen=True)
class Term:
    """A part of an optimiser step's loss. `loss` gives the share of the samples at some indices."""

    samples: Sequence[Sample]
    loss: Callable[[list[int]], LossOutput]
    own: Sequence[int] | None = None  # as in `Share`


def imitation(policy: Policy, samples: Sequence[Sample], weight: float = 1.0) -> Term:
    """The mean negative log-likelihood of the trained tokens."""
    tokens = sum(map(len, samples))

    def loss(chosen: list[int]) -> LossOutput:
        nll_S = -policy([samples[index] for index in chosen], 1.0).logprobs_S
        return LossOutput(weight * nll_S.sum() / tokens, {"imitation_loss": nll_S})

    return Term(samples, loss)


class Learner(ScheduledAdamW):
    """Runs the policy on samples, in micro-batches that fit in memory and are divided among the ranks."""

    def __init__(self, policy: Policy, settings: OptimiserSettings, compute: ComputeSettings, steps: int) -> None:
        super().__init__(policy.trainable(), settings, steps)
        self.policy, self.world = policy, policy.world
        self.budget = compute.budget_on(policy.hardware.device.type)

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def update(self, terms: Sequence[Term], step: int, measure: bool = False) -> Metrics:
        metrics = self.accumulate(terms)
        return metrics | self.apply_gradient(step, metrics["loss"], measure)

    def accumulate(self, terms: Sequence[Term]) -> Metrics:
        """Leave the step's gradient in the parameters."""
        return self._within_memory(lambda: self._backward(terms), [each for term in terms for each in term.samples])

    def score(
        self, model: Scorer, samples: Sequence[Sample], temperature: float, features: bool = False
    ) -> list[tuple[Tensor, Tensor]]:
        """Each sample's log-probabilities and, if asked, features; on the CPU, on every rank."""
        found = self.score_own(model, Share(samples, None), temperature, features)
        everyones = {index: pair for part in self.world.gather(found) for index, pair in part.items()}
        return [everyones[index] for index in range(len(samples))]

    @torch.no_grad()
    def score_own(
        self, model: Scorer, share: Share, temperature: float, features: bool = False
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """The same for this rank's samples alone, by their index."""
        samples, found = share.samples, {}

        def score() -> None:
            for chosen, counts in self._micro_batches(share, model):
                scores = model([samples[index] for index in chosen], temperature, features=features)
                lengths = [len(samples[index]) for index in chosen]
                rows = scores.features_SH if features else torch.empty(sum(lengths), 0)
                for index, *pair in zip(chosen, scores.logprobs_S.split(lengths), rows.split(lengths), strict=True):
                    if counts:
                        found[index] = (pair[0].to("cpu", copy=True), pair[1].to("cpu", copy=True))

        self._within_memory(score, samples)
        return found

    def logprobs(self, model: Scorer | None, samples: Sequence[Sample], temperature: float) -> list[Tensor]:
        """Under the policy, if no other model is given."""
        return [logprobs_T for logprobs_T, _ in self.score(model or self.policy, samples, temperature)]

    def estimate(self, critic: Critic, episodes: Sequence[Episode], temperature: float) -> dict[Episode, Estimate]:
        samples = [sample for episode in episodes for sample in episode.samples]
        scores = self.score(self.policy, samples, temperature, features=True)
        values = self.world.from_main(critic.values([features for _, features in scores]))  # so all ranks choose alike
        return by_episode(episodes, [(*score, values_T) for score, values_T in zip(scores, values, strict=True)])

    def _within_memory(self, work: Callable[[], Result], samples: Sequence[Sample]) -> Result:
        """If memory runs out, start again with half the budget."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError as error:
                if self.world.sharded:
                    raise  # the other ranks are inside a collective, so the attempt cannot go on
                if self.budget <= min(len(sample.tokens) for sample in samples):
                    raise InputError(
                        "One sequence does not fit in memory. Set compute.activation_checkpointing, use model.lora, "
                        "or lower max_new_tokens or compute.engine.memory_share."
                    ) from error
            self.budget //= 2
            log.warning("Out of memory: repeating the pass with a token budget of %d.", self.budget)

    def _backward(self, terms: Sequence[Term]) -> Metrics:
        self.optimiser.zero_grad()
        losses, values = [], defaultdict(list)
        for term in terms:
            for chosen, counts in self._micro_batches(Share(term.samples, term.own), self.policy):
                output = term.loss(chosen)
                (output.loss * (self.world.size if counts else 0)).backward()  # FSDP averages over the ranks
                if counts:
                    losses.append(output.loss.detach())
                    for name, each in output.metrics.items():
                        values[name].append(each.detach().float().flatten())
        sums = {name: (float(torch.cat(parts).sum()), sum(map(len, parts))) for name, parts in values.items()}
        return _pooled_means(self.world.gather(sums)) | {"loss": sum(self.world.gather(float(sum(losses))))}

    def _micro_batches(self, share: Share, model: Scorer) -> Iterator[tuple[list[int], bool]]:
        """This rank's batches, and whether each counts: a rank that runs out must keep step with the others."""
        (samples, own), network = share, model.network
        if own is None:
            own = self.world.balance([len(sample.tokens) for sample in samples])[self.world.rank]
        # Each batch must take one forward pass, since every pass of a sharded model is a collective.
        batches = split_by_budget(
            [samples[index] for index in own],
            self.budget,
            shared=network.takes_trees,
            alone_above=network.length_threshold,
        )
        most = max(self.world.gather(len(batches)))
        yield from (([own[index] for index in batch], True) for batch in batches)
        yield from (([0], False) for _ in range(most - len(batches)))


def by_episode(episodes: Sequence[Episode], rows: Iterable[Sequence[Tensor]]) -> dict[Episode, Estimate]:
    """Joins the estimates of each episode's samples."""
    rows = iter(rows)
    return {each: Estimate(*map(_joined, zip(*islice(rows, len(each.samples)), strict=True))) for each in episodes}


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))  # features are too large to copy for nothing


def _pooled_means(ranks: list[dict[str, tuple[float, int]]]) -> Metrics:
    """From each rank's sum and count of a metric's values, their mean over all ranks."""
    totals: Metrics = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for sums in ranks:
        for name, (total, count) in sums.items():
            totals[name] += total
            counts[name] += count
    return {name: totals[name] / count for name, count in counts.items() if count}

"""What is particular to RL on an action policy: one ratio an action, and values that are learnt with the backbone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nudgeflow.algorithms import Batch
from nudgeflow.explore.episode import Episode, Turn
from nudgeflow.models.sample import Author, Sample
from nudgeflow.objectives import LossOutput, Totals
from nudgeflow.objectives.advantages import step_gae, value_loss, whiten
from nudgeflow.training.critic import ValueEstimator, explained_variance
from nudgeflow.training.job import Metrics
from nudgeflow.training.objective import Objective
from nudgeflow.training.rl import RlTrainer


class ActionObjective(Objective):
    """To the policy loss, an action is a response of one token, whose log-probability is the sum of its tokens'."""

    def gives_gradient(self, sample: Sample, first_update: bool) -> bool:
        return sample.value is not None or super().gives_gradient(sample, first_update)

    def totals(self, samples: Sequence[Sample]) -> Totals:
        return Totals(len(samples), len(samples), 1)

    def loss(self, samples: list[Sample], totals: Totals) -> LossOutput:
        wanted, length = self.policy_loss.divergences(samples) | self.guidance.divergences(samples), len(samples[0])
        scores = self.policy(samples, self.phase.temperature, list(wanted.values()), features=bool(samples[0].value))
        measured = dict(zip(wanted, scores.divergences, strict=True))
        teacher_B = measured["teacher"].view(-1, length).mean(1) if "teacher" in measured else None
        actions = samples if length == 1 else list(map(_as_one_token, samples))
        batch, metrics = self._loss_inputs(actions, totals, scores.logprobs_S.view(-1, length).sum(1), teacher_B)
        output = self.policy_loss.function(batch)
        loss, metrics = output.loss, metrics | output.metrics | {"sampler_gap": metrics["sampler_gap"] / length}
        if (kl_S := self.guidance.penalty(samples, scores.logprobs_S, measured)) is not None:
            loss = loss + self.guidance.coefficient * kl_S.sum() / (length * totals.responses)
            metrics["reference_kl"] = kl_S
        if scores.features_SH is not None:
            values_B = scores.features_SH[::length, 0]  # at the position before the action
            old_B, targets_B = torch.tensor([each.value for each in samples], device=values_B.device).unbind(1)
            error = value_loss(values_B, old_B, targets_B, self.phase.critic.clip)
            loss = loss + self.phase.critic.weight * error * len(samples) / totals.responses
            metrics["value_loss"] = error.expand(len(samples))
        return LossOutput(loss, metrics)


class ActionTrainer(RlTrainer):
    objective_class = ActionObjective
    critic_class = ValueEstimator

    def advantages(self, batch: Batch) -> tuple[list[list[Sample]], Metrics]:
        """Each action by itself and in a random order, so that every update mixes episodes."""
        uses_gae, metrics = self.phase.advantage.kind == "gae", {}
        samples = batch.samples if uses_gae else [each for group in self.algorithm.samples(batch) for each in group]
        if self.critic and (found := _step_advantages(batch, self.critic)):
            advantages_S, values_S, old = found
            targets_S = advantages_S + values_S
            metrics = explained_variance(advantages_S, targets_S)
            whitened_S = whiten(advantages_S, torch.ones_like(values_S, dtype=torch.bool))
            rows = zip(
                whitened_S[:, None].expand(-1, len(old[0])), old, values_S.tolist(), targets_S.tolist(), strict=True
            )
            known = dict(zip((sample.frame for sample in batch.samples), rows, strict=True))
            samples = [_with_values(sample, *known[sample.frame], uses_gae) for sample in samples]
        order = np.random.default_rng([self.seed, batch.step, 2]).permutation(len(samples))
        return [[samples[index]] for index in order], metrics


def _with_values(sample: Sample, gae_T: Tensor, old_T: Tensor, value: float, target: float, uses_gae: bool) -> Sample:
    advantages_T = gae_T.clone() if uses_gae else sample.advantages_T  # a view would be sent with the whole batch
    return replace(sample, advantages_T=advantages_T, old_T=old_T, value=(value, target))


def _step_advantages(batch: Batch, critic: ValueEstimator) -> tuple[Tensor, Tensor, list[Tensor]] | None:
    """Each action's advantage, value and log-probabilities, on rank 0. A truncated episode is bootstrapped."""
    truncated = {
        each: _one_step_more(each) for each in batch.episodes if each.turns[-1].truncated and each.turns[-1].last_seen
    }
    bootstrap = critic.estimate(list(truncated.values()))
    advantages, values, old = list[float](), list[float](), list[Tensor]()
    for episode in batch.episodes:
        estimate, length = batch.estimates[episode], len(episode.samples[0])
        own = estimate.values_T[::length].tolist()
        rewards = [turn.grade.reward or 0.0 for turn in episode.turns[-len(own) :] if turn.grade]
        last = bootstrap[truncated[episode]].values_T[0].item() if episode in truncated else 0.0
        advantages += step_gae(rewards, own, last, critic.discounts)
        values += own
        old += estimate.logprobs_T.split(length)
    return (torch.tensor(advantages), torch.tensor(values), old) if old else None


def _one_step_more(episode: Episode) -> Episode:
    """An episode of just the final observation, to get its value. The action is a dummy, which the value precedes."""
    last = episode.turns[-1]
    assert last.last_seen
    blank = Turn(last.last_seen.tokens, last.limit, frame=last.last_seen.frame)
    return Episode(episode.problem, (blank.insert(last.tokens, Author.POLICY),))


def _as_one_token(sample: Sample) -> Sample:
    old_T = None if sample.old_T is None else sample.old_T.sum()[None]
    sampled_T, first = sample.sampled_T.sum()[None], slice(1)
    return Sample((), sample.trained[first], sample.authors[first], sampled_T, sample.advantages_T[first], old_T)

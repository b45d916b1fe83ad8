"""The loss of an RL optimiser step: a phase's policy loss and guidance, over the samples that give a gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nudgeflow.algorithms.guidance import GUIDANCE
from nudgeflow.explore.context import PhaseContext
from nudgeflow.models.sample import Author, Sample
from nudgeflow.models.scorer import Divergence
from nudgeflow.objectives import LossInputs, LossOutput, Totals, mismatch_weights, weigh_gradient
from nudgeflow.objectives.guidance import jensen_shannon
from nudgeflow.objectives.losses import loss_function, loss_reduction
from nudgeflow.training.learner import Learner, Shard, Term


class PolicyLoss:
    """A loss of objectives/losses.py, with what it needs besides advantages. Most scale with the advantage."""

    def __init__(self, context: PhaseContext) -> None:
        self.settings: Any = context.phase.loss
        self.function = loss_function(self.settings)

    def acts_without_advantage(self, sample: Sample, first_update: bool) -> bool:
        """Whether a sample gives a gradient even if its advantages are all zero."""
        return False

    def divergences(self, samples: Sequence[Sample]) -> dict[str, Divergence]:
        return {}


class RegressionLoss(PolicyLoss):
    def acts_without_advantage(self, sample: Sample, first_update: bool) -> bool:
        """It also pulls a log-ratio back to zero."""
        return not first_update or (sample.corrected and self.settings.anchor == "const")


class DistillationLoss(PolicyLoss):
    def __init__(self, context: PhaseContext) -> None:
        super().__init__(context)
        self.teacher = context.load_teacher(self.settings.show_solution)

    def acts_without_advantage(self, sample: Sample, first_update: bool) -> bool:
        return True

    def divergences(self, samples: Sequence[Sample]) -> dict[str, Divergence]:
        measure = partial(jensen_shannon, teacher_share=self.settings.teacher_share)
        return {"teacher": Divergence(self.teacher, [each.teacher_view or each for each in samples], measure)}


class CustomLoss(PolicyLoss):
    def acts_without_advantage(self, sample: Sample, first_update: bool) -> bool:
        return not self.settings.scales_with_advantage


POLICY_LOSSES = {"regression": RegressionLoss, "distill": DistillationLoss, "custom": CustomLoss}


class Objective:
    """Scores samples with the policy, and hands the trained positions to the loss as one padded row for each."""

    def __init__(self, context: PhaseContext, learner: Learner) -> None:
        self.phase, self.learner, self.policy = context.phase, learner, learner.policy
        self.policy_loss = POLICY_LOSSES.get(self.phase.loss.kind, PolicyLoss)(context)
        self.guidance = GUIDANCE[self.phase.guidance.kind](context)
        is_guided = self.phase.guidance.kind != "none"
        self.reduction = loss_reduction(self.phase.loss, context.hardware.device) if is_guided else "token"

    def gives_gradient(self, sample: Sample, first_update: bool) -> bool:
        if sample.advantages_T.any() or self.guidance.reference is not None or not self.phase.skip_zero_advantage:
            return True
        return self.policy_loss.acts_without_advantage(sample, first_update)

    def totals(self, samples: Sequence[Sample]) -> Totals:
        """The loss's denominators. Samples without a gradient count too, so that skipping them changes nothing."""
        return Totals(len(samples), sum(map(len, samples)), self.phase.max_new_tokens)

    def terms(self, shard: Shard, totals: Totals) -> list[Term]:
        """What one optimiser step adds up. Every rank has the same number of them."""
        terms = [Term(shard, partial(self.loss, totals=totals))] if shard.padding else []
        if totals.responses and (demonstrations := self.guidance.demonstrations()):
            # They are a batch of their own, so their mean is scaled as the policy loss's mean is.
            mean_length = totals.tokens / totals.responses
            scale = {"sum": mean_length, "max-length": mean_length / totals.max_length}.get(self.reduction, 1)
            terms.append(self.learner.imitation(demonstrations, self.guidance.coefficient * scale))
        return terms

    def loss(self, samples: list[Sample], totals: Totals) -> LossOutput:
        wanted = self.policy_loss.divergences(samples) | self.guidance.divergences(samples)
        scores = self.policy(samples, self.phase.temperature, list(wanted.values()))
        measured = dict(zip(wanted, scores.divergences, strict=True))
        batch, diagnostics = self._loss_inputs(samples, totals, scores.logprobs_S, measured.get("teacher"))
        output = self.policy_loss.function(batch)
        metrics = diagnostics | output.metrics | {"sampler_gap": diagnostics["sampler_gap"]}  # it guards the run
        if (kl_S := self.guidance.penalty(samples, scores.logprobs_S, measured)) is None:
            return LossOutput(output.loss, metrics)
        loss = output.loss + self.guidance.coefficient * batch.reduce(as_grid(kl_S, batch.mask_BT), self.reduction)
        return LossOutput(loss, metrics | {"reference_kl": kl_S})

    def _loss_inputs(
        self, samples: list[Sample], totals: Totals, logprobs_S: Tensor, divergence_S: Tensor | None
    ) -> tuple[LossInputs, dict[str, Tensor]]:
        """What the policy loss receives, and the metrics that every loss shares."""
        lengths, device = list(map(len, samples)), self.policy.hardware.device
        mask_BT = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)
        grid = partial(as_grid, mask_BT=mask_BT)
        current_S = logprobs_S.detach()
        sampled_S = torch.cat([sample.sampled_T for sample in samples]).to(device)
        current = zip(samples, current_S.split(lengths), strict=True)
        old_S = torch.cat([now_T if each.old_T is None else each.old_T.to(device) for each, now_T in current])
        weights_S = mismatch_weights(old_S, sampled_S, self.phase.mismatch)
        batch = LossInputs(
            logprobs_BT=grid(weigh_gradient(logprobs_S, weights_S)),
            old_logprobs_BT=grid(old_S),
            advantages_BT=grid(torch.cat([sample.advantages_T for sample in samples])),
            mask_BT=mask_BT,
            corrected_BT=grid(torch.tensor([who is Author.CORRECTOR for each in samples for who in each.authors])),
            totals=totals,
            divergence_BT=None if divergence_S is None else grid(weights_S * divergence_S),
        )
        drawn_S = ~sampled_S.isnan()  # not written by a judge
        log_ratio_S = (current_S - old_S)[drawn_S].clamp(-20, 20)
        return batch, {
            "approx_kl": log_ratio_S.expm1() - log_ratio_S,
            "sampler_gap": (current_S - sampled_S)[drawn_S].abs(),
            "mismatch_weight": weights_S,
        }


def as_grid(flat_S: Tensor, mask_BT: Tensor) -> Tensor:
    """One row for each sample, padded with zeros."""
    return flat_S.new_zeros(mask_BT.shape, device=mask_BT.device).masked_scatter(mask_BT, flat_S.to(mask_BT.device))

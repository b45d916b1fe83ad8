"""The loss of an RL optimiser step: a phase's policy loss and guidance, over the samples that give a gradient."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nudgeflow.algorithms.guidance import GUIDANCE
from nudgeflow.algorithms.policy_loss import make_policy_loss
from nudgeflow.config.training import Phase
from nudgeflow.explore.stream import Stream
from nudgeflow.models.sample import Author, Sample
from nudgeflow.models.scorer import Scorer
from nudgeflow.objectives import LossInputs, LossOutput, Totals
from nudgeflow.objectives.base import mismatch_weights, weigh_gradient
from nudgeflow.objectives.losses import loss_reduction
from nudgeflow.training.learner import Share, Term, imitation
from nudgeflow.training.policy import Policy


class Objective:
    """Scores samples with the policy, and hands the trained positions to the loss as one padded row for each."""

    def __init__(
        self, phase: Phase, policy: Policy, teacher: Scorer | None, reference: Scorer | None, solved: Stream | None
    ) -> None:
        self.phase, self.policy = phase, policy
        self.loss = make_policy_loss(phase.loss, teacher)
        self.guidance = GUIDANCE[phase.guidance.kind](phase, reference, solved)
        self.guided = reference is not None or solved is not None
        self.reduction = loss_reduction(phase.loss, policy.hardware.device) if self.guided else "token"

    def begin(self, step: int) -> None:
        self.guidance.begin(step)

    def gives_gradient(self, sample: Sample, first_update: bool) -> bool:
        if sample.advantages_T.any() or self.guidance.reference is not None or not self.phase.skip_zero_advantage:
            return True
        return self.loss.acts_without_advantage(sample, first_update)

    def terms(self, everything: Sequence[Sample], useful: Sequence[Sample]) -> list[Term]:
        """Skipped samples count in the denominators, so that skipping them changes nothing."""
        return self.terms_of(Share(useful, None), self.totals(everything))

    def totals(self, everything: Sequence[Sample]) -> Totals:
        return Totals(len(everything), sum(map(len, everything)), self.phase.max_new_tokens)

    def terms_of(self, share: Share, totals: Totals) -> list[Term]:
        useful = share.samples
        terms = [Term(useful, lambda chosen: self._loss([useful[index] for index in chosen], totals), share.own)]
        if demonstrations := self.guidance.demonstrations(self.policy.chat):
            # They are a batch of their own, so their mean is scaled as the policy loss's mean is.
            mean_length = totals.tokens / totals.responses
            scale = {"sum": mean_length, "max-length": mean_length / totals.max_length}.get(self.reduction, 1)
            terms.append(imitation(self.policy, demonstrations, self.guidance.coefficient * scale))
        return [term for term in terms if term.samples]

    def _loss(self, samples: list[Sample], totals: Totals) -> LossOutput:
        wanted = self.loss.divergences(samples) | self.guidance.divergences(samples)
        scores = self.policy(samples, self.phase.temperature, list(wanted.values()))
        measured = dict(zip(wanted, scores.divergences, strict=True))
        batch, diagnostics = self._loss_inputs(samples, totals, scores.logprobs_S, measured.get("teacher"))
        output = self.loss.function(batch)
        metrics = diagnostics | output.metrics | {"sampler_gap": diagnostics["sampler_gap"]}  # it guards the run
        if (kl_S := self.guidance.penalty(samples, scores.logprobs_S, measured)) is None:
            return LossOutput(output.loss, metrics)
        loss = output.loss + self.guidance.coefficient * batch.reduce(_grid(kl_S, batch.mask_BT), self.reduction)
        return LossOutput(loss, metrics | {"reference_kl": kl_S})

    def _loss_inputs(
        self, samples: list[Sample], totals: Totals, logprobs_S: Tensor, divergence_S: Tensor | None
    ) -> tuple[LossInputs, dict[str, Tensor]]:
        """What the policy loss receives, and the metrics that every loss shares."""
        lengths, device = list(map(len, samples)), self.policy.hardware.device
        mask_BT = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)
        grid = partial(_grid, mask_BT=mask_BT)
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


def _grid(flat_S: Tensor, mask_BT: Tensor) -> Tensor:
    """One row for each sample, padded with zeros."""
    return flat_S.new_zeros(mask_BT.shape, device=mask_BT.device).masked_scatter(mask_BT, flat_S.to(mask_BT.device))

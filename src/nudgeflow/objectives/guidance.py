"""Terms that hold the policy near another model or its data, and their schedule."""

import math

import torch
from torch import Tensor

from nudgeflow.config.parts import AnnealedGuidance, DistillLoss, Guidance, KlPenaltyGuidance
from nudgeflow.objectives import LossInputs, LossOutput


def guidance_coefficient(settings: Guidance, step: int, steps: int) -> float:
    """Hold, fall linearly, then stay at zero. `step` counts from 0."""
    if not isinstance(settings, AnnealedGuidance):
        return settings.coefficient if isinstance(settings, KlPenaltyGuidance) else 0.0
    progress = step / steps
    if progress >= settings.off_at:
        return 0.0
    if progress < settings.hold_until:
        return settings.coefficient
    return settings.coefficient * (settings.off_at - progress) / (settings.off_at - settings.hold_until)


def kl_divergence(first_NV: Tensor, second_NV: Tensor) -> Tensor:
    """KL(first, second) at each position, from log-probabilities."""
    return (first_NV.exp() * (first_NV - second_NV)).sum(-1)


def jensen_shannon(teacher_NV: Tensor, policy_NV: Tensor, teacher_share: float) -> Tensor:
    """The generalised divergence. At shares 0 and 1, where it vanishes, the two KL divergences stand in."""
    if teacher_share == 0:
        return kl_divergence(teacher_NV, policy_NV)
    if teacher_share == 1:
        return kl_divergence(policy_NV, teacher_NV)
    mixture_NV = torch.logaddexp(teacher_NV + math.log(teacher_share), policy_NV + math.log1p(-teacher_share))
    return torch.lerp(kl_divergence(policy_NV, mixture_NV), kl_divergence(teacher_NV, mixture_NV), teacher_share)


def sampled_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy, reference), from the sampled tokens alone."""
    difference = (reference_logprobs - logprobs).clamp(-20, 20)
    return (difference.exp() - difference - 1).clamp(max=10)


def distill_loss(batch: LossInputs, settings: DistillLoss) -> LossOutput:
    """OPSD. The divergence needs whole distributions, so it is computed with the head, chunk by chunk."""
    assert batch.divergence_BT is not None
    return LossOutput(batch.reduce(batch.divergence_BT, "token"), {"divergence": batch.divergence_BT[batch.mask_BT]})

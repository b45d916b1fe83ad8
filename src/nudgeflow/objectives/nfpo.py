"""NFPO, and DPPO, whose trust region it keeps."""

import math

import torch
from torch import Tensor

from nudgeflow.config.parts import DppoLoss, NfpoLoss
from nudgeflow.objectives.base import LossInputs, LossOutput


def trust_mask(batch: LossInputs, divergence: str, delta: float) -> Tensor:
    """False where a token's probability has already moved by more than `delta`, in the advantage's direction."""
    new, old = batch.logprobs_BT.detach().exp(), batch.old_logprobs_BT.exp()
    if divergence == "tv":
        distance = (new - old).abs()
    else:
        rest_new, rest_old = (1 - new).clamp(min=1e-7), (1 - old).clamp(min=1e-7)
        distance = -old * batch.log_ratio_BT.detach() + rest_old * (rest_old / rest_new).log()
    outward = torch.where(batch.advantages_BT > 0, new > old, new < old)
    return ~(outward & (distance > delta))


def forward_trace(log_ratio_BT: Tensor, settings: NfpoLoss) -> Tensor:
    """At each token, the clipped product of the next N - 1 clipped ratios."""
    bound, length = math.log(settings.factor_clip), log_ratio_BT.shape[1]
    running_BT = log_ratio_BT.clamp(-bound, bound).cumsum(1)
    last_T = (torch.arange(length, device=running_BT.device) + settings.horizon - 1).clamp(max=length - 1)
    return (running_BT[:, last_T] - running_BT).exp().clamp(*settings.trace_clip)


def switches(weight_BT: Tensor, mask_BT: Tensor) -> Tensor:
    """For each pair of neighbouring tokens, whether their weights lie on opposite sides of 1, beyond rounding."""
    side_BT = (weight_BT > 1.001).int() - (weight_BT < 0.999).int()
    return (side_BT[:, 1:] * side_BT[:, :-1] < 0)[mask_BT[:, 1:]]


def nfpo_loss(batch: LossInputs, settings: NfpoLoss) -> LossOutput:
    log_ratio_BT = batch.log_ratio_BT.detach()
    ratio_BT, trace_BT = log_ratio_BT.clamp(-10, 10).exp(), forward_trace(log_ratio_BT, settings)
    trusted_BT = trust_mask(batch, settings.divergence, settings.delta)
    losses_BT = -batch.advantages_BT * ratio_BT * trace_BT * trusted_BT * batch.logprobs_BT
    low, high = settings.trace_clip
    return LossOutput(
        batch.reduce(losses_BT, settings.reduction),
        {
            "masked_share": ~trusted_BT[batch.mask_BT],
            "trace_clipped_share": ((trace_BT <= low) | (trace_BT >= high))[batch.mask_BT],
            "switch_frequency": switches(ratio_BT * trace_BT, batch.mask_BT),
            "ratio_switch_frequency": switches(ratio_BT, batch.mask_BT),
        },
    )


def dppo_loss(batch: LossInputs, settings: DppoLoss) -> LossOutput:
    ratio_BT = batch.ratio_BT.detach().clamp(max=settings.ratio_cap)
    trusted_BT = trust_mask(batch, settings.divergence, settings.delta)
    losses_BT = -batch.advantages_BT * ratio_BT * trusted_BT * batch.logprobs_BT
    return LossOutput(batch.reduce(losses_BT, settings.reduction), {"masked_share": ~trusted_BT[batch.mask_BT]})

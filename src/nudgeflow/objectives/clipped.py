"""PPO's clipped loss, on tokens (PPO, GRPO, Dr. GRPO, DAPO), on responses (GSPO), and reweighted (FIPO)."""

import math

import torch
from torch import Tensor

from nudgeflow.config.parts import ClipLoss, FipoLoss, GspoLoss
from nudgeflow.objectives.advantages import discounted_sums
from nudgeflow.objectives.base import LossInputs, LossOutput


def pessimistic(
    ratio: Tensor, advantage: Tensor, low: float, high: float, dual_clip: float | None = None
) -> tuple[Tensor, Tensor]:
    """max(-A ratio, -A clip(ratio)), and where the clip removed the gradient."""
    bounded = torch.where(advantage >= 0, ratio.clamp(max=1 + high), ratio.clamp(1 - low, dual_clip))
    return -advantage * bounded, (bounded != ratio) & (advantage != 0)


def clip_loss(batch: LossInputs, settings: ClipLoss) -> LossOutput:
    losses_BT, clipped_BT = pessimistic(
        batch.ratio_BT, batch.advantages_BT, settings.clip_low, settings.clip_high, settings.dual_clip
    )
    return LossOutput(batch.reduce(losses_BT, settings.reduction), {"clipped_share": clipped_BT[batch.mask_BT]})


def gspo_loss(batch: LossInputs, settings: GspoLoss) -> LossOutput:
    ratio_B = (batch.log_ratio_BT.sum(1) / batch.lengths_B).clamp(max=10).exp()
    losses_B, clipped_B = pessimistic(ratio_B, batch.advantages_B, settings.clip_low, settings.clip_high)
    return LossOutput(losses_B.sum() / batch.totals.responses, {"clipped_share": clipped_B})


def fipo_loss(batch: LossInputs, settings: FipoLoss) -> LossOutput:
    log_ratio_BT, negative_BT = batch.log_ratio_BT.detach().clamp(-20, 20), batch.advantages_BT < 0
    extreme_BT = log_ratio_BT > math.log(settings.dual_clip)
    future_BT = discounted_sums(torch.where(extreme_BT, 0.0, log_ratio_BT), 2 ** (-1 / settings.half_life))
    weight_BT = future_BT.exp().clamp(0.8 if settings.two_sided else 1.0, 1.2)
    weight_BT = torch.where(negative_BT & (log_ratio_BT > math.log(10)), weight_BT.clamp(0.8, 1.0), weight_BT)
    losses_BT, clipped_BT = pessimistic(
        batch.ratio_BT, batch.advantages_BT * weight_BT, settings.clip_low, settings.clip_high, settings.dual_clip
    )
    dropped_B = (negative_BT & extreme_BT).sum(1) > 1
    return LossOutput(
        batch.reduce(losses_BT * ~dropped_B[:, None], "token"),
        {
            "clipped_share": clipped_BT[batch.mask_BT],
            "future_weight": weight_BT[batch.mask_BT],
            "dropped_share": dropped_B,
        },
    )

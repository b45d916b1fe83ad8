"""TIC-GRPO: one likelihood ratio for the whole response, capped from above; and its two ablations."""

import math

from nudgeflow.config.parts import TicLoss
from nudgeflow.objectives.base import LossInputs, LossOutput
from nudgeflow.objectives.clipped import pessimistic


def tic_loss(batch: LossInputs, settings: TicLoss) -> LossOutput:
    if settings.ratio == "trajectory":
        log_ratio, advantage = batch.log_ratio_BT.sum(1), batch.advantages_B
    else:
        log_ratio, advantage = batch.log_ratio_BT[batch.mask_BT], batch.advantages_BT[batch.mask_BT]
    # Capped before the exponential, which would overflow on a long response.
    cap = math.log1p(settings.clip_high) if settings.clip == "upper" else 20
    ratio = log_ratio.clamp(max=cap).exp()
    if settings.clip == "upper":
        losses, capped = -advantage * ratio, log_ratio > cap
    else:
        losses, capped = pessimistic(ratio, advantage, settings.clip_low, settings.clip_high)
    return LossOutput(
        losses.sum() / batch.denominator(settings.reduction),
        {"capped_share": capped, "ratio_mean": ratio, "ratio_mean_square": ratio**2},
    )

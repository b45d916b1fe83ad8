"""MInTRL's loss: regress a response's scaled log-ratio on its advantage, with no importance weight."""

import torch

from nudgeflow.config.parts import RegressionLoss
from nudgeflow.objectives.base import LossInputs, LossOutput


def regression_loss(batch: LossInputs, settings: RegressionLoss) -> LossOutput:
    anchored_BT = batch.corrected_BT & batch.mask_BT & (settings.anchor == "const")
    # Moving an anchor from the old log-probability to kappa adds this much to the response's advantage.
    lift_B = settings.beta * torch.where(anchored_BT, settings.kappa - batch.old_logprobs_BT, 0.0).sum(1)
    residual_B = settings.beta * batch.log_ratio_BT.sum(1) - lift_B - batch.advantages_B
    return LossOutput((residual_B**2).sum() / batch.totals.responses, {"anchor_lift": lift_B[anchored_BT.any(1)]})

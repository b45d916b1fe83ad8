"""Losses for answers that people have rated. In their inputs, an answer's advantage is its score, from 0 to 1."""

import torch
from torch import Tensor

from nudgeflow.objectives import LossInputs, LossOutput

SUREST = -1e-3  # the highest log-probability that a thumbs-down counts, so that its loss is finite


def log_complement(logprobs: Tensor) -> Tensor:
    """log(1 - p)."""
    return torch.log(-torch.expm1(logprobs + SUREST))


def thumb_loss(batch: LossInputs) -> LossOutput:
    """The negative log-likelihood of the thumb, if it is up with the probability that the model gives the answer."""
    logprobs_B, scores_B = (batch.logprobs_BT * batch.mask_BT).sum(1), batch.advantages_B
    others_B = log_complement(logprobs_B)
    return LossOutput(-(scores_B * logprobs_B + (1 - scores_B) * others_B).sum() / batch.totals.responses)


def liked_loss(batch: LossInputs) -> LossOutput:
    """Imitates each answer as far as it was liked."""
    return LossOutput(batch.reduce(-batch.advantages_BT * batch.logprobs_BT, "sum"))


def kto_loss(batch: LossInputs, beta: float, divergence: float) -> LossOutput:
    """KTO, with equal weights for both thumbs. `divergence` estimates the policy's KL from the reference."""
    liked_B, scores_B = torch.sigmoid(beta * (batch.log_ratio_BT.sum(1) - divergence)), batch.advantages_B
    return LossOutput((scores_B * (1 - liked_B) + (1 - scores_B) * liked_B).sum() / batch.totals.responses)

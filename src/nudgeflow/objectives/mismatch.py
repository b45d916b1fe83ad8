"""Corrects for a sampler whose probabilities differ a little from the trainer's."""

import torch
from torch import Tensor

TRUNCATION = 2.0
ICEPOP_BAND = (0.5, 5.0)


def mismatch_weights(trainer_logprobs: Tensor, sampler_logprobs: Tensor, kind: str) -> Tensor:
    """Each token's ratio of trainer to sampler, bounded. Tokens that were not sampled (NaN) weigh 1."""
    ratio = (trainer_logprobs - sampler_logprobs).nan_to_num(0.0).exp()
    if kind == "icepop":
        return torch.where((ratio >= ICEPOP_BAND[0]) & (ratio <= ICEPOP_BAND[1]), ratio, 0.0)
    return ratio.clamp(max=TRUNCATION) if kind == "truncate" else torch.ones_like(ratio)


def weigh_gradient(logprobs: Tensor, weights: Tensor) -> Tensor:
    """The same values, with each token's gradient scaled. This weights any loss, also one over whole responses."""
    return logprobs.detach() + weights * (logprobs - logprobs.detach())

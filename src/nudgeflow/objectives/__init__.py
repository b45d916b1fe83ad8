"""Advantages, policy losses and guidance terms, as pure functions of tensors.

Shapes: B responses, T tokens, G rollouts of one prompt, V vocabulary.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from nudgeflow.config.parts import Reduction

Averaging = Reduction | Literal["sum"]  # `sum` adds up each response's tokens, and averages over the responses

# For `mismatch_weights`, which corrects for a sampler whose probabilities differ a little from the trainer's.
TRUNCATION = 2.0  # a larger ratio is capped
ICEPOP_BAND = (0.5, 5.0)  # a token whose ratio is outside this gets no gradient


@dataclass(frozen=True)
class Totals:
    """The size of the whole optimiser step. Dividing by these makes the gradient independent of micro-batching."""

    responses: int
    tokens: int
    max_length: int


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch of responses, padded on the right. Prompts and replayed prefixes are not in it."""

    logprobs_BT: Tensor  # under the weights being trained; only this and `divergence_BT` carry a gradient
    old_logprobs_BT: Tensor  # under the weights that made the rollouts
    advantages_BT: Tensor
    mask_BT: Tensor  # False on padding
    corrected_BT: Tensor  # True where a judge wrote the token
    totals: Totals
    divergence_BT: Tensor | None = None  # from the teacher, for distillation

    @property
    def log_ratio_BT(self) -> Tensor:
        """Zero on padding."""
        return torch.where(self.mask_BT, self.logprobs_BT - self.old_logprobs_BT, 0.0)

    @property
    def ratio_BT(self) -> Tensor:
        return self.log_ratio_BT.clamp(-20, 20).exp()

    @property
    def advantages_B(self) -> Tensor:
        """For advantages that are the same throughout a response."""
        return self.advantages_BT[:, 0]

    @property
    def lengths_B(self) -> Tensor:
        return self.mask_BT.sum(1)

    def reduce(self, losses_BT: Tensor, reduction: Averaging) -> Tensor:
        """This micro-batch's share of the step's loss."""
        sums_B = torch.where(self.mask_BT, losses_BT, 0.0).sum(1)
        return (sums_B / self.lengths_B if reduction == "sequence" else sums_B).sum() / self.denominator(reduction)

    def denominator(self, reduction: Averaging) -> int:
        if reduction == "token":
            return self.totals.tokens
        return self.totals.responses * (self.totals.max_length if reduction == "max-length" else 1)


@dataclass(frozen=True)
class LossOutput:
    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)  # values of tokens or responses; their mean is logged


def mismatch_weights(trainer_logprobs: Tensor, sampler_logprobs: Tensor, kind: str) -> Tensor:
    """Each token's ratio of trainer to sampler, bounded. Tokens that were not sampled (NaN) weigh 1."""
    ratio = (trainer_logprobs - sampler_logprobs).nan_to_num(0.0).exp()
    if kind == "icepop":
        return torch.where((ratio >= ICEPOP_BAND[0]) & (ratio <= ICEPOP_BAND[1]), ratio, 0.0)
    return ratio.clamp(max=TRUNCATION) if kind == "truncate" else torch.ones_like(ratio)


def weigh_gradient(logprobs: Tensor, weights: Tensor) -> Tensor:
    """The same values, with each token's gradient scaled. This weights any loss, also one over whole responses."""
    return logprobs.detach() + weights * (logprobs - logprobs.detach())

"""The losses of the supervised phases: rejection sampling and DPO."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from nudgeflow.config.parts import DpoLoss, ImitationLoss
from nudgeflow.objectives.base import LossInputs, LossOutput


def imitation_loss(batch: LossInputs, settings: ImitationLoss) -> LossOutput:
    """The negative log-likelihood of the rollouts that were kept, whose advantage is 1."""
    return LossOutput(batch.reduce(-batch.advantages_BT * batch.logprobs_BT, "token"))


def dpo_loss(logprobs_P2: Tensor, reference_P2: Tensor, settings: DpoLoss) -> LossOutput:
    """From the log-probabilities of each pair's chosen and rejected reply, summed over their tokens."""
    chosen_P, rejected_P = (settings.beta * (logprobs_P2 - reference_P2)).unbind(1)
    margins_P = chosen_P - rejected_P
    metrics = {"preference_margin": margins_P, "preference_accuracy": margins_P > 0}
    return LossOutput(
        -logsigmoid(margins_P).mean(), metrics | {"chosen_reward": chosen_P, "rejected_reward": rejected_P}
    )

"""From a loss's settings to its function."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nudgeflow.config.parts import CustomLoss, GspoLoss, Loss, Reduction
from nudgeflow.objectives.base import Averaging, LossInputs, LossOutput, Totals
from nudgeflow.objectives.clipped import clip_loss, fipo_loss, gspo_loss
from nudgeflow.objectives.guidance import distill_loss
from nudgeflow.objectives.nfpo import dppo_loss, nfpo_loss
from nudgeflow.objectives.regression import regression_loss
from nudgeflow.objectives.supervised import imitation_loss
from nudgeflow.objectives.tic import tic_loss
from nudgeflow.system.errors import InputError
from nudgeflow.system.plugins import load_plugin

LossFunction = Callable[[LossInputs], LossOutput]

LOSSES: dict[str, Callable[[LossInputs, Any], LossOutput]] = {
    "clip": clip_loss,
    "gspo": gspo_loss,
    "fipo": fipo_loss,
    "dppo": dppo_loss,
    "nfpo": nfpo_loss,
    "tic": tic_loss,
    "regression": regression_loss,
    "distill": distill_loss,
    "imitation": imitation_loss,
}


def loss_function(settings: Loss) -> LossFunction:
    if isinstance(settings, CustomLoss):
        return _users_loss(settings)
    return lambda batch: LOSSES[settings.kind](batch, settings)


def loss_reduction(settings: Loss, device: torch.device) -> Averaging:
    """How the loss averages over a step. Guidance averages alike, so that their ratio is the coefficient's alone."""
    if isinstance(settings, CustomLoss):
        with device:
            return _observed_reduction(_users_loss(settings))
    if settings.kind == "regression":
        return "sum"
    return "sequence" if isinstance(settings, GspoLoss) else getattr(settings, "reduction", "token")


def _observed_reduction(loss: LossFunction) -> Reduction:
    """Call a user's loss on a small batch, and see which of the totals it divides by."""
    read = set()

    class WatchedTotals(Totals):
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    old_BT, mask_BT = torch.full((2, 4), -1.0), torch.ones(2, 4, dtype=torch.bool)
    advantages_BT = torch.tensor([[1.0] * 4, [-1.0] * 4])
    loss(LossInputs(old_BT.clone().requires_grad_(), old_BT, advantages_BT, mask_BT, ~mask_BT, WatchedTotals(2, 8, 8)))
    if "tokens" in read:
        return "token"
    return "max-length" if "max_length" in read else "sequence"


def _users_loss(settings: CustomLoss) -> LossFunction:
    function = load_plugin(settings.path)
    try:
        inspect.signature(function).bind(None, **settings.options)
    except TypeError as error:
        raise InputError(f"The loss {settings.path} must take a batch and its options: {error}.") from error

    def checked(batch: LossInputs) -> LossOutput:
        result = function(batch, **settings.options)
        output = LossOutput(result) if isinstance(result, Tensor) else result
        if not isinstance(output, LossOutput) or output.loss.ndim or not output.loss.requires_grad:
            raise InputError(
                f"The loss {settings.path} must return one number that depends on batch.logprobs_BT, "
                "as a tensor or in a LossOutput. batch.reduce(losses, 'token') makes one."
            )
        return output

    return checked

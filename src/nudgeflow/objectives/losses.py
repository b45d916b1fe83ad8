"""From a loss's settings to its function."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from nudgeflow.config.parts import CustomLoss, Loss
from nudgeflow.errors import InputError
from nudgeflow.objectives.base import LossInputs, LossOutput
from nudgeflow.objectives.clipped import clip_loss, fipo_loss, gspo_loss
from nudgeflow.objectives.guidance import distill_loss
from nudgeflow.objectives.nfpo import dppo_loss, nfpo_loss
from nudgeflow.objectives.regression import regression_loss
from nudgeflow.objectives.tic import tic_loss
from nudgeflow.plugins import load_plugin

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
}


def loss_function(settings: Loss) -> LossFunction:
    if isinstance(settings, CustomLoss):
        return _users_loss(settings)
    return lambda batch: LOSSES[settings.kind](batch, settings)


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

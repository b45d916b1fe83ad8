"""How many GPUs a stage is given, and the check that it can use them."""

import os

from nudgeflow.config.executor import runs_model
from nudgeflow.config.settings import Settings
from nudgeflow.system.errors import FatalError

GPUS_VARIABLE = "NUDGEFLOW_GPUS"  # how many the container or worker was meant to have


def gpus_to_request(settings: Settings, stage: str) -> int:
    """On each host of a pool."""
    chosen = settings.executor.resources(stage).gpus
    return settings.gpus_used(stage) if chosen is None else chosen


def require_gpus(settings: Settings, stage: str) -> None:
    """`auto` would fall back on the CPU, and train for days without a word."""
    if not int(os.environ.get(GPUS_VARIABLE) or 0) or settings.compute.device != "auto" or not runs_model(stage):
        return
    import torch

    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        remedy = "Check the driver with `nvidia-smi`" if torch.version.cuda else "Use the GPU image"
        raise FatalError(
            f"A GPU was asked for, but torch {torch.__version__} cannot use one: {str(error).rstrip('.')}. {remedy}. "
            "To train on the CPU, set compute.device=cpu."
        ) from error

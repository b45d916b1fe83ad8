"""The one training loop, and the trainers that run on it: SFT, DPO, RL and feedback. Needs no Prefect, MLflow or DVC.

Start at `RlTrainer.step` in rl.py, which `run_loop` in loop.py repeats.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from nudgeflow.config.actions import ActionModel
from nudgeflow.config.training import Phase
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader
from nudgeflow.training.actions import ActionTrainer
from nudgeflow.training.checkpoints import run_identity
from nudgeflow.training.dpo import train_dpo
from nudgeflow.training.export import export_model
from nudgeflow.training.job import FROM_BASE, Job, PhaseInputs
from nudgeflow.training.loop import run_loop
from nudgeflow.training.rl import RlTrainer
from nudgeflow.training.sft import train_sft

__all__ = ["Job", "PhaseInputs", "export_model", "train_rl", "train_sft"]

log = logging.getLogger(__name__)


def train_rl(
    job: Job, phase: Phase, problems: Sequence[Problem], grader: Grader | None, inputs: PhaseInputs = FROM_BASE
) -> dict[str, Any]:
    """Run one phase. Returns its counts and, with `validate_every`, its learning curve under `validation`.

    `grader` rewards the answers. It is None if `inputs.env` gives the rewards.
    """
    if phase.loss.kind == "dpo":
        return train_dpo(job, phase, problems, replace(inputs, validation_grader=inputs.validation_grader or grader))
    identity = run_identity(job, phase, problems, inputs)
    trainer_class = ActionTrainer if isinstance(job.model, ActionModel) else RlTrainer
    with ExitStack() as resources:
        trainer = trainer_class(job, phase, problems, grader, resources, inputs)
        totals = run_loop(job, trainer, phase.steps, identity, trainer.validator(inputs.validation))
    if trainer.world.is_main:
        trainer.save_output(job.output)
        if not totals["updates"]:
            log.warning(
                "Phase %r left the weights as they were: no rollout did better than another. "
                "Train SFT longer, raise max_new_tokens, or choose problems that the model sometimes solves.",
                phase.name,
            )
    return totals

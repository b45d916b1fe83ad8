"""Trains the grader of dialogue on the data's preference pairs."""

from typing import Any

from nudgeflow.pipeline.context import Context
from nudgeflow.stages.sft import training_job
from nudgeflow.training.reward_model import fit_reward_model


def run(context: Context) -> dict[str, Any]:
    pairs, held_out = context.problems("train"), context.problems("validation")
    return fit_reward_model(training_job(context), context.settings.rewards, pairs, held_out, context.entry.key)

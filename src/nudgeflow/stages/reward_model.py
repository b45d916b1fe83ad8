"""Trains the grader of dialogue on the data's preference pairs."""

from typing import Any

from nudgeflow.rewards.reward_model import train_reward_model
from nudgeflow.stages.context import Context


def run(context: Context) -> dict[str, Any]:
    pairs, held_out = context.problems("train"), context.problems("validation")
    settings = context.settings
    return train_reward_model(settings.rewards, pairs, held_out, context.output, settings.seed, context.report)

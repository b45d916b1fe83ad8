"""The graders that score models, the same for checkpoints, for the stage that ships and for the gate."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from nudgeflow.pipeline.context import Context
from nudgeflow.rewards.graders import Router, open_grader


def evaluation_grader(context: Context) -> Callable[[], AbstractContextManager[Router]]:
    """A function that opens them, which can be sent to other ranks."""
    trained = None if context.settings.evaluation.reward_model else context.trained("reward-model")
    return partial(open_grader, context.settings.evaluation_rewards, trained)

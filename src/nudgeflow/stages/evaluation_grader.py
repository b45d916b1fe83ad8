"""The graders that score models, the same for checkpoints, for the stage that ships and for the gate."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from nudgeflow.pipeline.context import Context
from nudgeflow.rewards.graders import Router, open_grader


def evaluation_grader(context: Context) -> Callable[[], AbstractContextManager[Router]]:
    """A function that opens them, which can be sent to other ranks."""
    return partial(open_grader, context.settings.evaluation_rewards, context.evaluation_reward_model)

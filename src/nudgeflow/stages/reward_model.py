"""Trains the grader of dialogue on the data's preference pairs."""

import signal
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from nudgeflow.models.world import World
from nudgeflow.pipeline.context import Context
from nudgeflow.rewards.reward_model import train_reward_model
from nudgeflow.training.checkpoints import Checkpoints
from nudgeflow.training.learner import adam_state
from nudgeflow.training.loop import noting_sigterm


def run(context: Context) -> dict[str, Any]:
    pairs, held_out = context.problems("train"), context.problems("validation")
    settings = context.settings
    checkpoints = Checkpoints(context.checkpoints, context.entry.key, World())
    steps = partial(resumable_steps, checkpoints, settings.compute.checkpoint_seconds)
    return train_reward_model(settings.rewards, pairs, held_out, context.output, settings.seed, context.report, steps)


def resumable_steps(
    checkpoints: Checkpoints, seconds: float, model: torch.nn.Module, optimiser: torch.optim.Optimizer, total: int
) -> Iterator[int]:
    """The steps that are left after the last checkpoint, which it restores. It checkpoints between them."""
    tensors = adam_state(optimiser, dict(model.named_parameters()))
    saved, last_saved = checkpoints.restore(tensors), time.monotonic()
    with noting_sigterm() as terminated:
        for step in range(saved["steps"] if saved else 0, total):
            yield step
            stop = terminated.is_set()
            if stop or time.monotonic() - last_saved >= seconds:
                checkpoints.save(step + 1, tensors, {"steps": step + 1})
                last_saved = time.monotonic()
            if stop:
                raise SystemExit(128 + signal.SIGTERM)

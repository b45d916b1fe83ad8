"""Supervised training on worked solutions."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from nudgeflow.algorithms.imitation import demonstrations
from nudgeflow.config.training import SftSettings
from nudgeflow.explore.stream import Stream
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.system.errors import InputError
from nudgeflow.training.checkpoints import run_identity
from nudgeflow.training.job import Job, Metrics, PhaseInputs
from nudgeflow.training.learner import Learner, imitation
from nudgeflow.training.loop import run_loop
from nudgeflow.training.policy import Policy


def train_sft(
    job: Job, settings: SftSettings, problems: Sequence[Problem], weights: Mapping[str, float] | None = None
) -> Metrics:
    """Train the base model on the problems' solutions. `weights` gives each dataset's share of the draws."""
    solved = [problem for problem in problems if problem.solution]
    if not solved:
        raise InputError("No row has a worked solution to train on. Name a dataset that has some in data.sft.")
    if settings.max_rows:  # chosen by content, so that new rows change the sample little
        solved = sorted(solved, key=lambda each: zlib.crc32(f"{job.seed} {each.id}".encode()))[: settings.max_rows]
    steps = math.ceil(len(solved) * settings.epochs / settings.batch_size)
    trainer = SftTrainer(job, settings, Stream(solved, job.seed % 2**32, weights), steps)
    return run_loop(job, trainer, steps, run_identity(job, settings, solved, PhaseInputs(weights=weights)))


class SftTrainer:
    """Takes the steps of SFT: problems → demonstrations → update."""

    def __init__(self, job: Job, settings: SftSettings, stream: Stream, steps: int) -> None:
        hardware = pick_hardware(job.compute)
        self.policy = Policy(job.model, job, hardware, World.join(hardware.device))
        self.learner = Learner(self.policy, settings, job.compute, steps)
        self.stream, self.batch_size = stream, settings.batch_size

    def step(self, step: int) -> Metrics:
        samples = demonstrations(self.stream.take(self.batch_size), self.policy.chat)
        metrics = self.learner.update([imitation(self.policy, samples)], step) if samples else {}
        metrics.pop("imitation_loss", None)  # it is the loss
        return metrics | {
            "tokens": sum(len(sample.tokens) for sample in samples),
            "overlong_rows": self.batch_size - len(samples),
        }

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors()

    def state(self) -> dict[str, dict[str, Any]]:
        return {"position": self.stream.taken}

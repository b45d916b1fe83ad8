"""Supervised training on worked solutions."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from nudgeflow.config.training import SftSettings
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.packing import Span
from nudgeflow.models.thinking import awaited_tag
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.system.errors import InputError
from nudgeflow.training.checkpoints import run_identity
from nudgeflow.training.job import Job, Metrics, PhaseInputs
from nudgeflow.training.learner import Learner, imitation
from nudgeflow.training.loop import run_loop
from nudgeflow.training.policy import Policy
from nudgeflow.training.stream import Stream


def train_sft(
    job: Job, settings: SftSettings, problems: Sequence[Problem], weights: Mapping[str, float] | None = None
) -> Metrics:
    """Train the base model on the problems' solutions. `weights` gives each dataset's share of the draws."""
    worked = [problem for problem in problems if problem.solution]
    if not worked:
        raise InputError("No row has a worked solution to train on. Name a dataset that has some in data.sft.")
    if settings.max_rows:  # chosen by content, so that new rows change the sample little
        worked = sorted(worked, key=lambda each: zlib.crc32(f"{job.seed} {each.id}".encode()))[: settings.max_rows]
    steps = math.ceil(len(worked) * settings.epochs / settings.batch_size)
    trainer = SftTrainer(job, settings, Stream(worked, job.seed % 2**32, weights), steps)
    return run_loop(job, trainer, steps, run_identity(job, settings, worked, PhaseInputs(weights=weights)))


def demonstrations(problems: Sequence[Problem], chat: Chat) -> list[Span]:
    """Each solution after its prompt. Those that outgrow the model's context are left out, never cut."""
    prompts = chat.prompts([problem.messages for problem in problems])
    spans = [
        Span(prompt + chat.response(_past_thinking(problem.solution or "", chat, prompt)), len(prompt))
        for problem, prompt in zip(problems, prompts, strict=True)
    ]
    return [span for span in spans if len(span.tokens) <= (chat.context_length or math.inf)]


def _past_thinking(solution: str, chat: Chat, prompt: Sequence[int]) -> str:
    """A plain solution must close the thinking that the template opens, or it would teach answers that earn nothing."""
    closing = awaited_tag(chat, prompt)
    return f"{closing}\n\n{solution}" if closing and closing not in solution else solution


class SftTrainer:
    def __init__(self, job: Job, settings: SftSettings, stream: Stream, steps: int) -> None:
        hardware = pick_hardware(job.compute)
        self.policy = Policy(job.model, job, hardware, World.join(hardware.device))
        self.learner = Learner(self.policy, settings, job.compute, steps)
        self.stream, self.batch_size = stream, settings.batch_size

    def step(self, step: int) -> Metrics:
        spans = demonstrations(self.stream.take(self.batch_size), self.policy.chat)
        metrics = self.learner.update([imitation(self.policy, spans)], step) if spans else {}
        metrics.pop("imitation_loss", None)  # it is the loss
        return metrics | {
            "tokens": sum(len(span.tokens) for span in spans),
            "overlong_rows": self.batch_size - len(spans),
        }

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors()

    def state(self) -> dict[str, dict[str, Any]]:
        return {"position": self.stream.taken}

"""A phase of DPO, which learns from stored preference pairs and samples nothing."""

import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from nudgeflow.algorithms.imitation import fits, reply_sample
from nudgeflow.config.parts import DpoLoss
from nudgeflow.config.training import Phase
from nudgeflow.errors import InputError
from nudgeflow.explore.stream import Stream
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.sample import Sample
from nudgeflow.models.scorer import Scorer
from nudgeflow.models.world import World
from nudgeflow.objectives import LossOutput
from nudgeflow.objectives.losses import dpo_loss
from nudgeflow.problem import Message, Problem
from nudgeflow.system.files import write_json_lines
from nudgeflow.training.checkpoints import run_identity
from nudgeflow.training.job import Job, Metrics, PhaseInputs
from nudgeflow.training.learner import Learner, Term
from nudgeflow.training.loop import run_loop
from nudgeflow.training.policy import Policy
from nudgeflow.training.validation import Validation, open_collector, scoring_env


def train_dpo(job: Job, phase: Phase, problems: Sequence[Problem], inputs: PhaseInputs) -> dict[str, Any]:
    if not (pairs := [problem for problem in problems if problem.is_pair]):
        raise InputError(f"Phase {phase.name!r} learns from preference pairs, and no row has `chosen` and `rejected`.")
    trainer, validation = DpoTrainer(job, phase, pairs, inputs), None
    with ExitStack() as resources:
        if phase.validate_every:
            if (env := scoring_env(inputs)) is None:
                raise InputError(f"Phase {phase.name!r} sets validate_every. Give it a grader.")
            policy, weights = trainer.policy, trainer.learner.weights
            collector = open_collector(job, policy, env, resources)
            validation = Validation(
                phase, inputs.validation, policy, collector, weights, inputs.metric, form=inputs.form
            )
        totals = run_loop(job, trainer, phase.steps, run_identity(job, phase, pairs, inputs), validation)
    if trainer.policy.world.is_main:
        write_json_lines(job.output / "rollouts.jsonl", [])
    return totals


class DpoTrainer:
    """The reference is the model that the phase starts from."""

    def __init__(self, job: Job, phase: Phase, pairs: Sequence[Problem], inputs: PhaseInputs) -> None:
        assert isinstance(phase.loss, DpoLoss)
        self.settings, self.pairs_per_step, hardware = phase.loss, phase.prompts_per_step, pick_hardware(job.compute)
        self.stream = Stream(pairs, zlib.crc32(f"{job.seed} {phase.name}".encode()), inputs.weights)
        self.policy = Policy(job.model_of(inputs.start), job, hardware, World.join(hardware.device))
        self.reference = Scorer.frozen(self.policy.start, hardware, self.policy.world)
        self.learner = Learner(self.policy, phase, job.compute, phase.steps)

    def step(self, step: int) -> Metrics:
        pairs = [self.samples_of(problem) for problem in self.stream.take(self.pairs_per_step)]
        samples = [each for pair in pairs if all(fits(each, self.policy.chat) for each in pair) for each in pair]
        counts = {
            "rows": len(pairs),
            "overlong_rows": len(pairs) - len(samples) // 2,
            "tokens": sum(len(sample.tokens) for sample in samples),
            "updates": bool(samples),
        }
        if not samples:
            return dict(counts)
        return self.learner.update([self.term(samples)], step) | counts

    def samples_of(self, problem: Problem) -> list[Sample]:
        turns: list[Message] = [
            problem.taught_turn,
            problem.rejected_reply or {"role": "assistant", "content": problem.rejected or ""},
        ]
        return [reply_sample(self.policy.chat, problem.messages, turn, problem) for turn in turns]

    def term(self, samples: list[Sample]) -> Term:
        """`samples` alternate chosen and rejected."""
        shard = self.learner.scatter(samples, together=2)
        scores = self.learner.score(self.reference, shard, 1.0)
        scored = [replace(each, old_T=old_T) for each, (old_T, _) in zip(shard.samples, scores, strict=True)]
        padding = [replace(each, old_T=torch.zeros(len(each))) for each in shard.padding]
        return Term(shard._replace(samples=scored, padding=padding), partial(self._loss, len(samples)))

    def _loss(self, step_samples: int, samples: list[Sample]) -> LossOutput:
        logprobs = self.policy(samples, 1.0).logprobs_S.split(list(map(len, samples)))
        logprobs_P2 = torch.stack([each.sum() for each in logprobs]).view(-1, 2)
        reference_P2 = torch.stack([cast(Tensor, each.old_T).sum() for each in samples]).view(-1, 2)
        output = dpo_loss(logprobs_P2, reference_P2.to(logprobs_P2.device), self.settings)
        return LossOutput(output.loss * len(samples) / step_samples, output.metrics)

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors()

    def state(self) -> dict[str, dict[str, Any]]:
        return {"position": self.stream.taken}

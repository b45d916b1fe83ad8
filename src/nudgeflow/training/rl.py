"""An RL phase. `RlTrainer.step` is the whole algorithm; a method only chooses its parts."""

import logging
import math
import time
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nudgeflow.config.training import Phase
from nudgeflow.explore.metrics import rollout_metrics
from nudgeflow.explore.rollout import Group, graded, rewards_differ
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader
from nudgeflow.rewards.earning import earned_grades
from nudgeflow.sampling import Response
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import write_json_lines
from nudgeflow.training.assembly import Assembly, demonstration_stream
from nudgeflow.training.checkpoints import run_identity
from nudgeflow.training.credit import Credit, Example
from nudgeflow.training.job import Job, Metrics, PhaseInputs
from nudgeflow.training.learner import Learner
from nudgeflow.training.loop import run_loop
from nudgeflow.training.objective import Objective
from nudgeflow.training.policy import Policy
from nudgeflow.training.shared import SharedGrader
from nudgeflow.training.stream import Stream
from nudgeflow.training.updates import Updater
from nudgeflow.training.validation import Validator

log = logging.getLogger(__name__)

SAMPLED_STEPS = 20  # rollouts.jsonl shows one group from about this many steps
FROM_BASE = PhaseInputs()


def train_rl(
    job: Job, phase: Phase, problems: Sequence[Problem], grader: Grader, inputs: PhaseInputs = FROM_BASE
) -> dict[str, Any]:
    """Run one phase. Returns its counts and, with `validate_every`, its learning curve under `validation`."""
    identity = run_identity(job, phase, problems, inputs)
    with ExitStack() as resources:
        trainer = RlTrainer(job, phase, problems, grader, resources, inputs)
        totals = run_loop(job, trainer, phase.steps, identity, trainer.validator(inputs.validation))
    if trainer.policy.world.is_main:
        trainer.hand_over(job.output)
        if not totals["updates"]:
            log.warning(
                "Phase %r left the weights as they were: no rollout did better than another. "
                "Train SFT longer, raise max_new_tokens, or choose problems that the model sometimes solves.",
                phase.name,
            )
    return totals


class RlTrainer:
    def __init__(
        self,
        job: Job,
        phase: Phase,
        problems: Sequence[Problem],
        grader: Grader,
        resources: ExitStack,
        inputs: PhaseInputs = FROM_BASE,
    ) -> None:
        if not problems:
            raise InputError(f"Phase {phase.name!r} has no problems to train on. Check data.train and its rejects.")
        self.phase, self.seed = phase, zlib.crc32(f"{job.seed} {phase.name}".encode())
        self.stream = Stream(problems, self.seed, inputs.weights)
        self.worked = demonstration_stream(phase, inputs.demonstrations, self.seed + 1)
        hardware = pick_hardware(job.compute)
        self.policy = Policy(job.model_of(inputs.start), job, hardware, World.join(hardware.device))
        self.learner = Learner(self.policy, phase, job.compute, phase.steps)
        assembly = Assembly(job, phase, self.policy, inputs.start, inputs.reference, resources)
        self.critic, teacher = assembly.critic(self.seed), assembly.frozen_teacher()
        self.credit = Credit(phase, self.learner, self.critic, teacher)
        self.objective = Objective(phase, self.policy, teacher, assembly.frozen_reference(), self.worked)
        self.explorer = assembly.explorer(problems, grader, self.credit.appraise)
        self.updater = Updater(phase, self.learner, self.objective, self.explorer.engine.exact)
        self.grader = SharedGrader(grader, self.policy.world)
        self.validation_grader = SharedGrader(inputs.validation_grader or grader, self.policy.world)
        self.metric = inputs.metric
        self.samples: dict[str, Any] = {}

    def step(self, step: int) -> Metrics:
        """Sample and grade a batch with the current weights, turn its rewards into advantages, and train on it."""
        rng, started = np.random.default_rng([self.seed, step]), time.monotonic()
        self.explorer.engine.load_weights(self.policy)
        sampled, kept = self.collect(step, rng)
        self.explorer.engine.rest()
        metrics = rollout_metrics(sampled) | {"rollout_seconds": time.monotonic() - started}
        if not (usable := graded(sampled)):
            return metrics | {"updates": 0}

        examples, critic_metrics = self.credit.assign(kept, step)
        metrics |= critic_metrics | self.explorer.observe(usable, step, rng)
        self._keep_sample(usable, step)
        return metrics | self.updater.optimise(examples, step, probe=Example.of(usable[0][0]))

    def collect(self, step: int, rng: np.random.Generator) -> tuple[list[Group], list[Group]]:
        """All groups that were sampled, and those to train on: with several rounds, the ones whose rewards differ."""
        phase, sampled, kept = self.phase, [], []
        for _ in range(phase.sampling_rounds):
            groups = self.explorer.roll_out(self.stream.take(phase.prompts_per_step), step, rng)
            rollouts = [rollout for group in groups for rollout in group]
            responses = [Response.of(self.policy.chat, each.prompt, each.tokens, each.finished) for each in rollouts]
            grades = earned_grades(self.grader, [each.problem for each in rollouts], responses, phase.truncated)
            for rollout, grade in zip(rollouts, grades, strict=True):
                rollout.grade = grade
            sampled += groups
            kept += [group for group in graded(groups) if phase.sampling_rounds == 1 or rewards_differ(group)]
            if len(kept) >= phase.prompts_per_step:
                break
        return sampled, kept[: phase.prompts_per_step]

    def _keep_sample(self, groups: list[Group], step: int) -> None:
        if step % math.ceil(self.phase.steps / SAMPLED_STEPS) == 0:
            helped = [group for group in groups if any(each.cuts or each.replayed for each in group)]
            shown = max(helped or groups, key=rewards_differ)
            self.samples[str(step)] = [rollout.describe(self.policy.chat) for rollout in shown]

    def validator(self, problems: Sequence[Problem]) -> Validator | None:
        if not self.phase.validate_every:
            return None
        # The value head goes back with the policy whose features it reads.
        parameters = self.learner.parameters | (self.critic.parameters() if self.critic else {})
        weights = {name: parameter.detach() for name, parameter in parameters.items()}
        engine = self.explorer.engine
        return Validator(self.phase, problems, self.policy, engine, self.validation_grader, weights, self.metric)

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors() | (self.critic.tensors() if self.critic else {})

    def state(self) -> dict[str, dict[str, Any]]:
        state = {"position": self.stream.taken, "explorer": self.explorer.state, "samples": self.samples}
        return state | ({"demonstrations": self.worked.taken} if self.worked else {})

    def hand_over(self, output: Path) -> None:
        self.explorer.hand_over(output)
        if self.critic:
            self.critic.hand_over(output)
        write_json_lines(output / "rollouts.jsonl", [rollout for group in self.samples.values() for rollout in group])

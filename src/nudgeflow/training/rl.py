"""An RL phase. `RlTrainer.step` is the same for every method, which only chooses its parts."""

import logging
import math
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nudgeflow.algorithms import Batch
from nudgeflow.algorithms.credit import make_algorithm
from nudgeflow.config.actions import ActionModel
from nudgeflow.config.training import Phase
from nudgeflow.errors import InputError
from nudgeflow.explore.collector import Collector, PlannedEpisode
from nudgeflow.explore.episode import Group, graded, rewards_differ
from nudgeflow.explore.metrics import entropy_metrics, rollout_metrics
from nudgeflow.explore.stream import Curriculum, Stream
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader
from nudgeflow.sampling.engines import StreamingSampler, sampler_for
from nudgeflow.system.files import write_json_lines
from nudgeflow.training.actions import ActionObjective, action_samples
from nudgeflow.training.assembly import Assembly, demonstration_stream, environment
from nudgeflow.training.checkpoints import run_identity
from nudgeflow.training.dpo import train_dpo
from nudgeflow.training.job import FROM_BASE, Job, Metrics, PhaseInputs
from nudgeflow.training.learner import Learner
from nudgeflow.training.loop import run_loop
from nudgeflow.training.objective import Objective
from nudgeflow.training.policy import Policy
from nudgeflow.training.rollout_queue import RolloutQueue
from nudgeflow.training.team import Team
from nudgeflow.training.updates import Updater
from nudgeflow.training.validation import Validation, scoring_env

log = logging.getLogger(__name__)

SAMPLED_STEPS = 20  # rollouts.jsonl shows one group from about this many steps


def train_rl(
    job: Job, phase: Phase, problems: Sequence[Problem], grader: Grader | None, inputs: PhaseInputs = FROM_BASE
) -> dict[str, Any]:
    """Run one phase. Returns its counts and, with `validate_every`, its learning curve under `validation`.

    `grader` rewards the answers. It is None if `inputs.env` gives the rewards.
    """
    if phase.learns_from_pairs:
        return train_dpo(job, phase, problems, replace(inputs, validation_grader=inputs.validation_grader or grader))
    identity = run_identity(job, phase, problems, inputs)
    with ExitStack() as resources:
        trainer = RlTrainer(job, phase, problems, grader, resources, inputs)
        totals = run_loop(job, trainer, phase.steps, identity, trainer.validator(inputs.validation))
    if trainer.policy.world.is_main:
        trainer.save_output(job.output)
        if not totals["updates"]:
            log.warning(
                "Phase %r left the weights as they were: no rollout did better than another. "
                "Train SFT longer, raise max_new_tokens, or choose problems that the model sometimes solves.",
                phase.name,
            )
    return totals


class RlTrainer:
    """Takes one phase's steps: problems → episodes → samples → update → weights."""

    def __init__(
        self,
        job: Job,
        phase: Phase,
        problems: Sequence[Problem],
        grader: Grader | None,
        resources: ExitStack,
        inputs: PhaseInputs = FROM_BASE,
    ) -> None:
        if not problems:
            raise InputError(f"Phase {phase.name!r} has no problems to train on. Check data.train and its rejects.")
        self.phase, self.inputs, self.seed = phase, inputs, zlib.crc32(f"{job.seed} {phase.name}".encode())
        self.acts = isinstance(job.model, ActionModel)
        env = environment(phase, grader, inputs.env, self.acts)
        self.stream, self.curriculum = Stream(problems, self.seed, inputs.weights), Curriculum(phase.skip_unvaried)
        self.solved = demonstration_stream(phase, inputs.demonstrations, self.seed + 1)
        hardware = pick_hardware(job.compute)
        self.policy = Policy(
            job.model_of(inputs.start), job, hardware, World.join(hardware.device), self.acts and phase.needs_critic
        )
        self.learner = Learner(self.policy, phase, job.compute, phase.steps)
        assembly, chat = Assembly(job, phase, self.policy, inputs.start, inputs.reference, resources), self.policy.chat
        self.critic, teacher = assembly.critic(self.seed), assembly.frozen_teacher()
        objective = ActionObjective if self.acts else Objective
        self.objective = objective(phase, self.policy, teacher, assembly.frozen_reference(), self.solved)
        self.team = Team(self.learner, self.objective, self.critic)
        self.algorithm = make_algorithm(phase, chat, partial(self.team.logprobs, of_teacher=True))
        engine, self.exploration = assembly.exploration(problems, grader)
        self.updater = Updater(phase, self.learner, self.objective, engine.exact, self.team)
        self.sampler, self.queue = sampler_for(engine), RolloutQueue(problems)
        self.collector = Collector(
            *(self.sampler, env, chat, phase.max_new_tokens, phase.temperature, phase.truncated),
            world=self.policy.world.for_another_thread(),
            ranks_per_engine=job.compute.engine.tensor_parallel,
            streaming=isinstance(self.sampler, StreamingSampler),
        )
        # Training gets the second thread, since graders and judges may need the main one for signals.
        self._background = resources.enter_context(ThreadPoolExecutor(1, "training", hardware.enter_thread))
        self.shown: dict[str, Any] = {}  # for rollouts.jsonl, by step

    def step(self, step: int) -> Metrics:
        rng, started = np.random.default_rng([self.seed, step]), time.monotonic()
        queued = self.queue.take()
        samples_ahead = self.phase.max_staleness and step + 1 < self.phase.steps
        if queued is None or samples_ahead:
            self.sampler.update(self.policy, step)
        synced = time.monotonic()
        sampled = self.collect(step, rng)[0] if queued is None else queued
        if samples_ahead:
            training = self._background.submit(self.team.lead, partial(self._train, sampled, step))
            self.queue.put(self.collect(step + 1, np.random.default_rng([self.seed, step + 1, 1]))[0])
            collected, metrics = time.monotonic(), training.result()
        else:
            self.sampler.sleep()
            collected, metrics = time.monotonic(), self.team.lead(partial(self._train, sampled, step))
        # Only now, as the exploration's state must not change while episodes run.
        metrics |= self.team.lead(partial(self._learn_to_explore, sampled, step, rng))
        learnt = self.exploration.state, self.curriculum.outcomes(sampled)
        self.exploration.state, outcomes = self.policy.world.from_main(learnt)
        self.curriculum.is_varied.update(outcomes)
        return metrics | {"rollout_seconds": collected - started, "sync_seconds": synced - started}

    def collect(self, step: int, rng: np.random.Generator) -> tuple[list[Group], list[Group]]:
        """On rank 0: all groups that were sampled, and those to train on."""
        phase = self.phase

        def plan(first: int) -> list[list[PlannedEpisode]]:
            planned = self.exploration.plan(self.curriculum.take(self.stream, phase.prompts_per_step), step, rng)
            return [
                _seeded(group, self.seed, step, place, self.phase.explore.kind == "replay")
                for place, group in enumerate(planned, first)
            ]

        sampled = self.collector.collect_until(
            plan, phase.sampling_rounds, phase.prompts_per_step, lambda group: bool(self._kept([group]))
        )
        if phase.rescues:
            self._retry_failures(sampled, step, rng)
        return sampled, self._kept(sampled)

    def _retry_failures(self, groups: list[Group], step: int, rng: np.random.Generator) -> None:
        """Adds the new episodes to their groups, which only rank 0 has."""
        chosen, size = self.exploration.follow_up(groups, rng), self.phase.group_size
        failures = self.collector.world.from_main([(at, groups[at][0].problem, turns) for at, turns in chosen.items()])
        attempts = [
            _seeded([self.exploration.retry(problem, each) for each in turns], self.seed, step, at, first=size)
            for at, problem, turns in failures
        ]
        for place, episodes in zip(chosen, self.collector.collect(attempts), strict=True):
            groups[place] += episodes

    def _kept(self, sampled: list[Group]) -> list[Group]:
        """With several rounds, only groups whose rewards differ."""
        kept = [group for group in graded(sampled) if self.phase.sampling_rounds == 1 or rewards_differ(group)]
        return kept[: self.phase.prompts_per_step]

    def _train(self, sampled: list[Group], step: int) -> Metrics:
        batch = Batch(kept := self._kept(sampled), step, self.phase.overlong_share)
        metrics = rollout_metrics(sampled) | entropy_metrics(kept)
        if not (usable := graded(sampled)):
            return metrics | {"updates": 0}
        if self.phase.needs_critic and kept:
            batch = replace(batch, estimates=self.team.estimate(batch.episodes))
            metrics |= self.team.fit_critic(batch) if self.critic else {}
        if self.acts:
            samples, of_values = action_samples(
                batch, self.algorithm, self.team, np.random.default_rng([self.seed, step, 2])
            )
            metrics |= of_values
        else:
            samples = self.algorithm.samples(batch)
        self._candidates = self.exploration.candidates(sampled, step)
        estimates = dict(batch.estimates)
        if self.exploration.needs_values:
            estimates |= self.team.estimate([e for group in self._candidates for e in group if e not in estimates])
        self._values = {episode: estimate.values_T for episode, estimate in estimates.items()}
        self._keep_to_show(usable, step)
        return metrics | self.updater.optimise(samples, step, probe=usable[0][0].samples[0])

    def _learn_to_explore(self, sampled: list[Group], step: int, rng: np.random.Generator) -> Metrics:
        if not graded(sampled):
            return {}
        return self.exploration.observe(sampled, step) | self.exploration.store(self._candidates, self._values, rng)

    def _keep_to_show(self, groups: list[Group], step: int) -> None:
        if step % math.ceil(self.phase.steps / SAMPLED_STEPS) == 0:
            helped = [group for group in groups if any(each.turns[0].cuts or each.replayed for each in group)]
            shown = max(helped or groups, key=rewards_differ)
            self.shown[str(step)] = [episode.describe(self.policy.chat) for episode in shown]

    def validator(self, problems: Sequence[Problem]) -> Validation | None:
        if not self.phase.validate_every:
            return None
        # The value head goes back with the policy whose features it reads.
        parameters = self.learner.parameters | (self.critic.parameters() if self.critic else {})
        weights = {name: parameter.detach() for name, parameter in parameters.items()}
        collector = replace(self.collector, env=scoring_env(self.inputs) or self.collector.env)
        return Validation(
            self.phase, problems, self.policy, collector, weights, self.inputs.metric, patience=self.phase.patience
        )

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors() | (self.critic.tensors() if self.critic else {})

    def state(self) -> dict[str, dict[str, Any]]:
        state: dict[str, dict[str, Any]] = {
            "position": self.stream.taken,
            "explorer": self.exploration.state,
            "samples": self.shown,
            "curriculum": self.curriculum.is_varied,
        }
        state["queue"] = self.queue.state()
        return state | ({"demonstrations": self.solved.taken} if self.solved else {})

    def save_output(self, output: Path) -> None:
        self.exploration.save_output(output)
        if self.critic:
            self.critic.save_output(output)
        write_json_lines(output / "rollouts.jsonl", [episode for group in self.shown.values() for episode in group])


def _seeded(
    group: list[PlannedEpisode], seed: int, step: int, place: int, repeatable: bool = False, first: int = 0
) -> list[PlannedEpisode]:
    """By the problem's place in the step, as one problem may be drawn twice. The collector adds the turn.

    `first` is the number of members that the group has already.
    """
    env_seed, *seeds = np.random.SeedSequence([seed, step, place]).generate_state(1 + first + len(group)).tolist()
    if repeatable:  # a stored prefix leads to its state only from the same start
        env_seed = PlannedEpisode.keyed(group[0].problem).env_seed
    return [replace(attempt, seed=own, env_seed=env_seed) for attempt, own in zip(group, seeds[first:], strict=True)]

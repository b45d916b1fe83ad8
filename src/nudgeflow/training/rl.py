"""An RL step: sync, collect, score, advantages, scatter, update. Every method takes it, and only chooses its parts.

Every rank runs the same code. Rank 0 holds the episodes, so on the other ranks each list of them is empty, and those
ranks get their work from `Learner.scatter`.
"""

import math
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nudgeflow.algorithms import Batch
from nudgeflow.algorithms.credit import ALGORITHMS
from nudgeflow.config.actions import ActionModel
from nudgeflow.config.training import Phase
from nudgeflow.envs import EnvFactory, graded_answers
from nudgeflow.errors import FatalError, InputError
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.episode import Episode, Group, graded
from nudgeflow.explore.metrics import entropy_metrics, means, rollout_metrics
from nudgeflow.explore.rollouts import Rollouts
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.sample import Sample
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader
from nudgeflow.training.critic import Critic, ValueEstimator
from nudgeflow.training.job import FROM_BASE, Job, Metrics, PhaseInputs
from nudgeflow.training.learner import Learner
from nudgeflow.training.objective import Objective
from nudgeflow.training.policy import Policy
from nudgeflow.training.validation import Validation, scoring_env


class MiniBatch(NamedTuple):
    """The samples of one optimiser step."""

    samples: list[Sample]
    useful: list[Sample]  # those that give a gradient


class RlTrainer:
    objective_class = Objective
    critic_class: type[ValueEstimator] = Critic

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
        env, hardware = _environment(job, phase, grader, inputs.env), pick_hardware(job.compute)
        self.phase, self.inputs, self.seed = phase, inputs, zlib.crc32(f"{job.seed} {phase.name}".encode())
        self.world = World.join(hardware.device)
        self.policy = Policy(job.model_of(inputs.start), job, hardware, self.world, phase.needs("critic"))
        self.learner = Learner(self.policy, phase, job.compute, phase.steps)
        context = PhaseContext(
            phase=phase,
            seed=self.seed,
            base=job.model,
            start=self.policy.start,
            reference=job.model_of(inputs.reference),
            previous_output=inputs.start,
            chat=self.policy.chat,
            adapter_rank=self.policy.adapter_rank,
            compute=job.compute,
            hardware=hardware,
            world=self.world,
            problems=problems,
            demonstrations=inputs.demonstrations,
            grader=grader,
            resources=resources,
        )
        self.critic = self.critic_class(context, self.learner) if phase.needs("critic") else None
        self.algorithm = ALGORITHMS[phase.advantage.kind](context)
        self.objective = self.objective_class(context, self.learner)
        self.rollouts = Rollouts(context, env, inputs.weights)  # last, as vLLM takes a share of the memory that is left
        # Training gets the second thread, since graders and judges may need the main one for signals.
        self._background = resources.enter_context(ThreadPoolExecutor(1, "training", hardware.enter_thread))

    def step(self, step: int) -> Metrics:
        rollouts, rng, started = self.rollouts, np.random.default_rng([self.seed, step]), time.monotonic()
        groups, samples_ahead = rollouts.queue.take(), self.phase.max_staleness and step + 1 < self.phase.steps
        if groups is None or samples_ahead:
            rollouts.sampler.update(self.policy, step)
        synced = time.monotonic()
        if groups is None:
            groups = rollouts.collect(step, rng)
        candidates = rollouts.exploration.candidates(groups, step)
        if samples_ahead:
            training = self._background.submit(self.train, groups, candidates, step)
            rollouts.queue.put(rollouts.collect(step + 1, np.random.default_rng([self.seed, step + 1, 1])))
            collected, (metrics, values) = time.monotonic(), training.result()
        else:
            rollouts.sampler.sleep()
            collected, (metrics, values) = time.monotonic(), self.train(groups, candidates, step)
        metrics |= rollouts.learn(groups, candidates, values, step, rng)
        return self.world.from_main(metrics) | {
            "rollout_seconds": collected - started,
            "sync_seconds": synced - started,
        }

    def train(
        self, groups: list[Group], candidates: Sequence[Group], step: int
    ) -> tuple[Metrics, dict[Episode, Tensor]]:
        """Also returns the critic's values of the `candidates` for replay, which need the weights before the update."""
        phase, learner, objective = self.phase, self.learner, self.objective
        batch, usable = Batch(self.rollouts.to_train_on(groups), step, phase.overlong_share), graded(groups)
        metrics = rollout_metrics(groups) | entropy_metrics(batch.groups)
        if not self.world.from_main(bool(usable)):
            return metrics | {"updates": 0}, {}

        # Score
        if teacher := self.algorithm.teacher:
            batch = replace(batch, teacher_logprobs=learner.logprobs(teacher, batch.samples, phase.temperature))
        values = {}
        if self.critic:
            batch, of_critic = self.critic.learn(batch)
            metrics, estimates = metrics | of_critic, dict(batch.estimates)
            if self.rollouts.exploration.needs_values:
                estimates |= self.critic.estimate([e for group in candidates for e in group if e not in estimates])
            values = {episode: estimate.values_T for episode, estimate in estimates.items()}

        # Advantages
        samples, of_advantages = self.advantages(batch)
        objective.guidance.begin(step)
        minibatches = self._with_old_logprobs(self._split(samples))
        # Later updates see changed weights, so only the first can measure the gap. Without it, one sample is scored.
        probed_gap = self._gap(usable[0][0].samples[:1] if usable and not minibatches[0].useful else [])

        # Scatter and update
        results = []
        for minibatch in minibatches:
            shard, totals = learner.scatter(minibatch.useful), self.world.from_main(objective.totals(minibatch.samples))
            if terms := objective.terms(shard, totals):
                results.append(learner.update(terms, step, phase.log_update_norm))

        gap = results[0].get("sampler_gap", 0.0) if minibatches[0].useful else probed_gap
        self._check_gap(gap, batch.samples, step)
        names = sorted({name for result in results for name in result})
        metrics |= of_advantages | means(**{name: [each[name] for each in results if name in each] for name in names})
        trained = sum(len(minibatch.useful) for minibatch in minibatches)
        counts = {"sampler_gap": gap, "updates": len(results), "trained_rollouts": trained}
        return metrics | objective.guidance.metrics() | counts, values

    def advantages(self, batch: Batch) -> tuple[list[list[Sample]], Metrics]:
        """The samples with their advantages, in groups that an optimiser step takes whole."""
        return self.algorithm.samples(batch), {}

    def _split(self, groups: Sequence[list[Sample]]) -> list[MiniBatch]:
        """Always `updates_per_step` minibatches, so that all ranks loop equally often. Empty ones come last."""
        minibatches: list[MiniBatch] = []
        for indices in np.array_split(range(len(groups)), self.phase.updates_per_step):
            samples = [sample for index in indices for sample in groups[index]]
            useful = [each for each in samples if self.objective.gives_gradient(each, first_update=not minibatches)]
            if useful or (samples and self.objective.guidance.coefficient):
                minibatches.append(MiniBatch(samples, useful))
        return minibatches + [MiniBatch([], [])] * (self.phase.updates_per_step - len(minibatches))

    def _with_old_logprobs(self, minibatches: list[MiniBatch]) -> list[MiniBatch]:
        """Sets the denominators of the importance ratios: the log-probabilities before the step's first update.

        They cost a forward pass only where neither the sampler nor the first update's own pass gives them. That holds
        for stale rollouts too, whose distance from the sampler's older weights is corrected by `mismatch`.
        """
        phase, is_fresh = self.phase, not self.phase.max_staleness
        use_sampler = is_fresh and phase.old_logprobs == "sampler" and phase.mismatch != "icepop"
        sampler_is_exact = is_fresh and self.rollouts.sampler.engine.exact
        old, unknown = {}, []
        for order, minibatch in enumerate(minibatches):
            for sample in minibatch.useful:
                if not sample.corrected and (use_sampler or (order and sampler_is_exact)):
                    old[sample] = sample.sampled_T
                elif order and sample.old_T is None:
                    unknown.append(sample)
        old |= zip(unknown, self.learner.logprobs(self.policy, unknown, phase.temperature), strict=True)
        return [
            MiniBatch(samples, [replace(sample, old_T=old.get(sample, sample.old_T)) for sample in useful])
            for samples, useful in minibatches
        ]

    def _gap(self, samples: list[Sample]) -> float:
        """The mean difference between the trainer's and the sampler's log-probabilities."""
        scored = zip(samples, self.learner.logprobs(self.policy, samples, self.phase.temperature), strict=True)
        gap = sum((logprobs_T - sample.sampled_T).abs().nanmean().item() for sample, logprobs_T in scored)
        return 0.0 if math.isnan(gap) else gap

    def _check_gap(self, gap: float, samples: Sequence[Sample], step: int) -> None:
        if gap <= self.phase.max_sampler_gap:
            return
        message = (
            f"At step {step + 1}, sampler and trainer differ by {gap:.3f} a token in log-probability "
            f"(max_sampler_gap is {self.phase.max_sampler_gap}). The sampler's weights are stale, or it runs "
            "another model or precision."
        )
        if self.phase.max_staleness:
            message += " With max_staleness, a step may also move them too far: lower the learning rate."
        threshold = self.policy.network.length_threshold
        if any(len(sample.tokens) > threshold for sample in samples):
            message += f" Or keep sequences within {threshold} tokens, past which this model rescales positions."
        raise FatalError(message)

    def validator(self, problems: Sequence[Problem]) -> Validation | None:
        if not self.phase.validate_every:
            return None
        # `keep: best` restores the value head too, as it is fitted to that policy's features.
        parameters = self.learner.parameters | (self.critic.parameters() if self.critic else {})
        weights = {name: parameter.detach() for name, parameter in parameters.items()}
        collector = replace(self.rollouts.collector, env=scoring_env(self.inputs) or self.rollouts.collector.env)
        return Validation(
            self.phase, problems, self.policy, collector, weights, self.inputs.metric, form=self.inputs.form
        )

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors() | (self.critic.tensors() if self.critic else {})

    def state(self) -> dict[str, dict[str, Any]]:
        return self.rollouts.state() | self.objective.guidance.state()

    def save_output(self, output: Path) -> None:
        self.rollouts.save_output(output)
        if self.critic:
            self.critic.save_output(output)


def _environment(job: Job, phase: Phase, grader: Grader | None, env: EnvFactory | None) -> EnvFactory:
    if env is None and grader is not None:
        return graded_answers(grader)
    if env is None or grader is not None:
        raise InputError(f"Phase {phase.name!r} needs one source of rewards. Give it either a grader or `inputs.env`.")
    if reason := phase.unfit_for(acts=isinstance(job.model, ActionModel)):
        raise InputError(f"Phase {phase.name!r} {reason}.")
    return env

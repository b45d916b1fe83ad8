"""RRL's rollouts: some groups continue a stored prefix that the critic found promising."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from nudgeflow.config.parts import ReplayExplore
from nudgeflow.config.training import Phase
from nudgeflow.explore.intervention import ACCEPTED_PREFIXES
from nudgeflow.explore.metrics import means
from nudgeflow.explore.plain import Explorer
from nudgeflow.explore.replay_buffer import ReplayBuffer
from nudgeflow.explore.rollout import Group, Rollout, Source
from nudgeflow.explore.steps import answer_start, states_answer
from nudgeflow.models.chat import Chat
from nudgeflow.models.packing import Span
from nudgeflow.problem import Problem
from nudgeflow.sampling.base import Engine

Appraiser = Callable[[Sequence[Span]], list[Tensor]]


class ReplayExplorer(Explorer):
    def __init__(
        self,
        phase: Phase,
        engine: Engine,
        chat: Chat,
        settings: ReplayExplore,
        problems: Sequence[Problem],
        appraise: Appraiser | None,
    ) -> None:
        """`appraise` gives the critic's value before each token of some spans; without it, cuts are random."""
        super().__init__(phase, engine, chat)
        self.settings, self.appraise = settings, appraise
        self.problems = {problem.id: problem for problem in problems}
        epoch = math.ceil(len(problems) / phase.prompts_per_step)
        self.ramp_steps = epoch if settings.ramp_steps is None else settings.ramp_steps
        self.warmup_steps = phase.steps // 10 if settings.warmup_steps is None else settings.warmup_steps

    @property
    def buffer(self) -> ReplayBuffer:
        return ReplayBuffer(self.state, self.settings.buffer_size)

    def probability(self, step: int) -> float:
        return self.settings.probability * (step / self.ramp_steps if step < self.ramp_steps else 1)

    def take_over(self, previous_output: Path) -> None:
        """Store the prefixes that the judge of the phase before accepted."""
        path = previous_output / ACCEPTED_PREFIXES
        accepted = json.loads(path.read_text()) if self.settings.seed_from_judge and path.exists() else {}
        for problem, tokens in accepted.items():
            short = len(tokens) <= self.settings.max_prefix_share * self.phase.max_new_tokens
            if problem in self.problems and short and not states_answer(self.chat.text(tokens)):
                self.buffer.add(problem, tokens)

    def roll_out(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[Group]:
        buffer, chosen, prefixes = self.buffer, [], []
        for problem in problems:
            replay = rng.random() < self.probability(step)
            if replay and self.settings.revisit and problem.id not in buffer and buffer.entries:
                problem = self.problems[sorted(buffer.entries)[rng.integers(len(buffer.entries))]]
            chosen.append(problem)
            least_tried = self.settings.draw == "least-tried"
            prefixes.append(buffer.draw(problem.id, least_tried, rng) if replay and problem.id in buffer else [])
        groups = self.new_groups(chosen, step)
        for group, prefix in zip(groups, prefixes, strict=True):
            for rollout in group:
                rollout.insert(prefix[: rollout.limit - 1], Source.REPLAY)
        self.sample([rollout for group in groups for rollout in group], rng)
        return groups

    def observe(self, groups: Sequence[Group], step: int, rng: np.random.Generator) -> dict[str, float]:
        replays = [group for group in groups if group[0].replayed]
        for group in replays:
            if any(rollout.correct for rollout in group):
                self.buffer.retire(group[0].problem.id, group[0].tokens[: group[0].replayed])
        fresh = [group for group in groups if not group[0].replayed]
        if step >= self.warmup_steps:
            failures = [[rollout for rollout in group if not rollout.correct] for group in fresh]
            self._collect([failed for failed in failures if failed], rng)
        return means(
            replay_accuracy=[rollout.correct for group in replays for rollout in group],
            scratch_accuracy=[rollout.correct for group in fresh for rollout in group],
        ) | {"replays": len(replays), "stored_prefixes": len(self.buffer), "replay_probability": self.probability(step)}

    def _collect(self, failures: list[Group], rng: np.random.Generator) -> None:
        """For each problem that failed, the best prefix of its failed rollouts, and that of its worked solution."""
        sources = [] if self.settings.states == "canonical" else list(failures)
        if self.settings.states != "generated":
            sources += [[self._canonical(failed[0])] for failed in failures if failed[0].problem.solution]
        # Training has valued the rollouts that it uses, but not those that dynamic sampling dropped.
        unvalued = [rollout for rollouts in sources for rollout in rollouts if rollout.values_T is None]
        if self.appraise and unvalued:
            for rollout, values in zip(unvalued, self.appraise([each.span for each in unvalued]), strict=True):
                rollout.values_T = values
        for rollouts in sources:
            self._store_best(rollouts, rng)

    def _canonical(self, like: Rollout) -> Rollout:
        rollout = Rollout(like.problem, like.prompt, like.limit, like.policy_version)
        rollout.insert(self.chat.response(like.problem.solution or ""), Source.CORRECTOR)
        return rollout

    def _store_best(self, rollouts: list[Rollout], rng: np.random.Generator) -> None:
        best: tuple[float, list[int]] = (-math.inf, [])
        for rollout in rollouts:
            # A prefix that reached the answer would earn its reward for nothing.
            longest = int(self.settings.max_prefix_share * len(rollout.tokens))
            if rollout.problem.kind == "math":
                longest = min(longest, answer_start(rollout.tokens, self.chat))
            if not longest:
                continue
            values = rollout.values_T if self.appraise else None
            scores = rng.random(longest) if values is None else values[1 : longest + 1].numpy()
            best = max(best, (float(scores.max()), rollout.tokens[: 1 + int(scores.argmax())]))
        if best[1]:
            self.buffer.add(rollouts[0].problem.id, best[1])

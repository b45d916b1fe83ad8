"""Collects each step's episodes, and keeps what outlives a step, such as the position in the data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from torch import Tensor

from nudgeflow.envs import EnvFactory
from nudgeflow.explore.between_turns import TurnIntervention, TurnReplay
from nudgeflow.explore.collector import Collector, PlannedEpisode
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.episode import Episode, Group, Turn, graded, rewards_differ
from nudgeflow.explore.exploration import Exploration, Mentor
from nudgeflow.explore.intervention import Intervention
from nudgeflow.explore.replay import Replay
from nudgeflow.explore.stream import Curriculum, Stream
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.sampling.engines import StreamingSampler, sampler_for
from nudgeflow.system.files import write_json_lines

EXPLORATIONS: dict[str, type[Exploration]] = {
    "plain": Exploration,
    "intervention": Intervention,
    "replay": Replay,
    "mentor": Mentor,
}
IN_ENVIRONMENTS: dict[str, type[Exploration]] = EXPLORATIONS | {"intervention": TurnIntervention, "replay": TurnReplay}
SHOWN_STEPS = 20  # rollouts.jsonl shows one group from about this many steps
_TURNS = TypeAdapter(tuple[Turn, ...])


class Rollouts:
    """Every rank runs episodes. Rank 0 gets all the groups, and the others get empty lists."""

    def __init__(self, context: PhaseContext, env: EnvFactory, weights: Mapping[str, float] | None) -> None:
        self.phase, self.seed, self.world = context.phase, context.seed, context.world
        kind = (EXPLORATIONS if context.grader else IN_ENVIRONMENTS)[self.phase.explore.kind]
        engine = kind.open_engine(context)
        context.resources.callback(engine.close)
        self.exploration, self.sampler = kind.build(context, engine), sampler_for(engine)
        self.collector = Collector(
            sampler=self.sampler,
            env=env,
            chat=context.chat,
            max_new_tokens=self.phase.max_new_tokens,
            temperature=self.phase.temperature,
            truncated=self.phase.truncated,
            world=self.world.for_another_thread(),
            ranks_per_engine=context.compute.engine.tensor_parallel,
            streaming=isinstance(self.sampler, StreamingSampler),
        )
        self.stream = Stream(context.problems, self.seed, weights)
        self.curriculum = Curriculum(self.phase.skip_unvaried)
        self.queue = RolloutQueue(context.problems, self.world)
        self.shown: dict[str, Any] = {}  # for rollouts.jsonl, by step

    def collect(self, step: int, rng: np.random.Generator) -> list[Group]:
        """All the groups that are sampled for a step, with their rewards."""
        phase = self.phase

        def plan(first: int) -> list[list[PlannedEpisode]]:
            planned = self.exploration.plan(self.curriculum.take(self.stream, phase.prompts_per_step), step, rng)
            return [self._seeded(group, step, place) for place, group in enumerate(planned, first)]

        groups = self.collector.collect_until(
            plan, phase.sampling_rounds, phase.prompts_per_step, lambda group: bool(self.to_train_on([group]))
        )
        chosen = self.exploration.follow_up(groups, rng)
        failures = self.collector.world.from_main([(at, groups[at][0].problem, turns) for at, turns in chosen.items()])
        if failures:
            retries = [
                self._seeded([self.exploration.retry(problem, each) for each in turns], step, at, phase.group_size)
                for at, problem, turns in failures
            ]
            for place, episodes in zip(chosen, self.collector.collect(retries), strict=True):
                groups[place] += episodes
        self.exploration.end_step()
        return groups

    def to_train_on(self, groups: Sequence[Group]) -> list[Group]:
        """The graded groups, up to a step's worth. With several sampling rounds, only those whose rewards differ."""
        kept = [group for group in graded(groups) if self.phase.sampling_rounds == 1 or rewards_differ(group)]
        return kept[: self.phase.prompts_per_step]

    def learn(
        self,
        groups: Sequence[Group],
        candidates: Sequence[Group],
        values: Mapping[Episode, Tensor],
        step: int,
        rng: np.random.Generator,
    ) -> dict[str, float]:
        """Let the exploration and the curriculum learn from a step. No episode may be running."""
        metrics = {}
        if usable := graded(groups):
            metrics = self.exploration.observe(groups, step) | self.exploration.store(candidates, values, rng)
            if step % math.ceil(self.phase.steps / SHOWN_STEPS) == 0:
                helped = [group for group in usable if any(each.turns[0].cuts or each.replayed for each in group)]
                shown = max(helped or usable, key=rewards_differ)
                self.shown[str(step)] = [episode.describe(self.collector.chat) for episode in shown]
        learnt = self.exploration.state, self.curriculum.outcomes(groups)
        self.exploration.state, outcomes = self.world.from_main(learnt)
        self.curriculum.is_varied.update(outcomes)
        return metrics

    def state(self) -> dict[str, dict[str, Any]]:
        return {
            "position": self.stream.taken,
            "explorer": self.exploration.state,
            "samples": self.shown,
            "curriculum": self.curriculum.is_varied,
            "queue": self.queue.state(),
        }

    def save_output(self, output: Path) -> None:
        self.exploration.save_output(output)
        write_json_lines(output / "rollouts.jsonl", [episode for group in self.shown.values() for episode in group])

    def _seeded(self, group: list[PlannedEpisode], step: int, place: int, first: int = 0) -> list[PlannedEpisode]:
        """Seeds a group by its index in the step, not by its problem, which may be drawn twice.

        `first` is the number of members that the group has already.
        """
        sequence = np.random.SeedSequence([self.seed, step, place])
        env_seed, *seeds = sequence.generate_state(1 + first + len(group)).tolist()
        if self.exploration.repeats_starts:
            env_seed = PlannedEpisode.keyed(group[0].problem).env_seed
        return [replace(each, seed=own, env_seed=env_seed) for each, own in zip(group, seeds[first:], strict=True)]


class RolloutQueue:
    """Holds the batch that is sampled ahead under `max_staleness`. It is serialised only for a checkpoint."""

    def __init__(self, problems: Sequence[Problem], world: World) -> None:
        self._problems, self._world = problems, world
        self._groups: list[Group] | None = None
        self._state: dict[str, Any] = {}

    def put(self, groups: list[Group]) -> None:
        self._groups = groups

    def take(self) -> list[Group] | None:
        groups = self._groups
        if groups is None and "groups" in self._state:
            # Every rank restores the checkpoint's state, but only rank 0 may hold episodes.
            saved = self._state["groups"] if self._world.is_main else []
            groups = [[self._episode(*each) for each in group] for group in saved]
        self._groups, self._state = None, {}
        return groups

    def state(self) -> dict[str, Any]:
        if self._groups is not None:
            places = {id(problem): place for place, problem in enumerate(self._problems)}
            self._state["groups"] = [
                [[places[id(each.problem)], _TURNS.dump_python(each.turns), each.assisted] for each in group]
                for group in self._groups
            ]
        return self._state

    def _episode(self, place: int, turns: Any, assisted: bool) -> Episode:
        return Episode(self._problems[place], _TURNS.validate_python(turns), assisted)

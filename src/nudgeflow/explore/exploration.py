"""How a group of episodes is made. `Exploration` samples the policy alone, and is the base of the other kinds."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nudgeflow.config.parts import MentorExplore
from nudgeflow.config.training import Phase
from nudgeflow.explore.collector import Continue, PlannedEpisode
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.episode import Episode, Group, Turn, graded
from nudgeflow.explore.metrics import rescue_metrics
from nudgeflow.models.sample import Author
from nudgeflow.problem import Problem
from nudgeflow.sampling import Engine, open_engine
from nudgeflow.sampling.base import Completion, Request
from nudgeflow.sampling.builtin.mixture import MixtureEngine
from nudgeflow.system.batching import Batched

log = logging.getLogger(__name__)

Mixer = Callable[[Sequence[Request], float, float], tuple[list[Completion], list[float]]]


class Exploration:
    """Plans a step's episodes, and learns from them afterwards. Its state never changes while they run."""

    needs_values = False  # whether `store` reads the critic's values
    repeats_starts = False  # whether each episode of a problem must start from the same state

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self.state: dict[str, Any] = {}  # all that outlives a step, as JSON; checkpoints save it

    @staticmethod
    def open_engine(context: PhaseContext) -> Engine:
        return open_engine(context.start, context.compute, context.chat.stop_ids, adapter_rank=context.adapter_rank)

    @classmethod
    def build(cls, context: PhaseContext, engine: Engine) -> "Exploration":
        return cls(context.phase)

    def plan(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[list[PlannedEpisode]]:
        """A group of episodes for each problem."""
        return [[PlannedEpisode(problem)] * self.phase.group_size for problem in problems]

    def follow_up(self, groups: Sequence[Group], rng: np.random.Generator) -> dict[int, list[Turn]]:
        """The failed turns that get another try through `retry`, by the index of their group."""
        return {}

    def retry(self, problem: Problem, failed: Turn) -> PlannedEpisode:
        raise NotImplementedError

    def end_step(self) -> None:
        """The step's episodes have ended, so whatever was cached for them can go."""

    def observe(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        """Learn from all of a step's episodes. Returns metrics."""
        return {}

    def candidates(self, groups: Sequence[Group], step: int) -> list[Group]:
        """The episodes that `store` may keep a part of."""
        return []

    def store(
        self, candidates: Sequence[Group], values: Mapping[Episode, Tensor], rng: np.random.Generator
    ) -> dict[str, float]:
        return {}

    def save_output(self, output: Path) -> None:
        """Write what the next phase may use."""


class Mentor(Exploration):
    """MENTOR: part of each group is sampled from a mixture of policy and teacher."""

    def __init__(self, phase: Phase, settings: MentorExplore, mix: Mixer) -> None:
        """`mix` is `MixtureEngine.generate_mixed`."""
        super().__init__(phase)
        self.settings, self.mix = settings, mix
        self.state = {"threshold": 999.0}  # no entropy has been seen, so the teacher has almost no weight
        self._sample_mixed = Batched(self._sample_all, order=2)

    @staticmethod
    def open_engine(context: PhaseContext) -> Engine:
        if context.compute.engine.kind == "vllm":
            log.warning("mentor uses the built-in sampler, as vLLM cannot mix two models at every token.")
        return MixtureEngine(context.start, context.token_teacher(), context.compute, context.chat.stop_ids)

    @classmethod
    def build(cls, context: PhaseContext, engine: Engine) -> Exploration:
        assert isinstance(context.phase.explore, MentorExplore) and isinstance(engine, MixtureEngine)
        return cls(context.phase, context.phase.explore, engine.generate_mixed)

    def plan(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[list[PlannedEpisode]]:
        mixed = self.settings.mixed_count(self.phase.group_size)
        controls = self.phase.group_size - mixed
        return [
            [PlannedEpisode(each)] * controls + [PlannedEpisode(each, self._act_mixed, True)] * mixed
            for each in problems
        ]

    async def _act_mixed(self, turn: Turn, write: Continue) -> Turn:
        completion, entropies = await self._sample_mixed(turn.request())
        return replace(turn.extend(completion, Author.MIXTURE), entropies=entropies)

    def _sample_all(self, requests: list[Request]) -> list[tuple[Completion, list[float]]]:
        completions, entropies = self.mix(requests, self.phase.temperature, self.state["threshold"])
        # Only the quantile over a step is used, so the first turn carries the entropies of its whole batch.
        return [(completion, [] if index else entropies) for index, completion in enumerate(completions)]

    def observe(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        metrics = rescue_metrics(graded(groups)) | {"entropy_threshold": self.state["threshold"]}
        if entropies := [
            entropy for group in groups for each in group for turn in each.turns for entropy in turn.entropies
        ]:
            quantile = float(np.quantile(entropies, self.settings.entropy_quantile))
            self.state["threshold"] = max(quantile, self.settings.entropy_floor)
        return metrics

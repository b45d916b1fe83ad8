"""What the parts of a phase build themselves from: its settings, its models and its data."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import Hardware
from nudgeflow.models.loading import load_tokenizer, model_at
from nudgeflow.models.scorer import Scorer
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PhaseContext:
    phase: Phase
    seed: int
    base: ModelSettings
    start: ModelSettings  # the policy, before the phase
    reference: ModelSettings
    previous_output: Path | None  # of the stage that trained `start`
    chat: Chat
    adapter_rank: int | None
    compute: ComputeSettings
    hardware: Hardware
    world: World
    problems: Sequence[Problem]
    demonstrations: Sequence[Problem]
    grader: Grader | None  # None in an environment, which gives the rewards itself
    resources: ExitStack  # closes what a part opens

    @property
    def teacher(self) -> ModelSettings:
        return model_at(self.base, self.phase.teacher) if self.phase.teacher else self.reference

    def token_teacher(self) -> ModelSettings:
        """The teacher, for methods that compare it with the policy token by token."""
        if self.chat.tokenizer.get_vocab().items() - load_tokenizer(self.teacher).get_vocab().items():
            raise InputError(
                f"Phase {self.phase.name!r} needs a teacher with the policy's vocabulary, and {self.teacher.name} has "
                "another. Choose a model of the same family, or use it as the llm judge of mintrl."
            )
        return self.teacher

    def load_teacher(self, sees_solution: bool = False) -> Scorer:
        if not sees_solution and self.teacher == self.start:
            log.warning("The policy starts as its own teacher, and has nothing to learn from it. Set `teacher`.")
        return Scorer.frozen(self.token_teacher(), self.hardware, self.world)

    def load_reference(self) -> Scorer:
        return Scorer.frozen(self.reference, self.hardware, self.world)

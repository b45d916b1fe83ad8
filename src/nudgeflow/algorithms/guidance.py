"""The terms that hold the policy near a reference model or near demonstrations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nudgeflow.algorithms.imitation import demonstrations
from nudgeflow.config import parts
from nudgeflow.errors import InputError
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.stream import Stream
from nudgeflow.models.sample import Sample
from nudgeflow.models.scorer import Divergence
from nudgeflow.objectives.guidance import guidance_coefficient, kl_divergence, sampled_kl


class Guidance:
    """Adds nothing. Each kind overrides the part that it uses."""

    def __init__(self, context: PhaseContext) -> None:
        self.phase, self.coefficient = context.phase, 0.0
        self.reference = context.load_reference() if self.phase.needs("reference") else None

    def begin(self, step: int) -> None:
        self.coefficient = guidance_coefficient(self.phase.guidance, step, self.phase.steps)
        if not self.coefficient:
            self.reference = None  # the coefficient never rises again, so its memory can go

    def divergences(self, samples: Sequence[Sample]) -> dict[str, Divergence]:
        """What to measure over the whole vocabulary, while the policy scores the samples."""
        return {}

    def penalty(self, samples: Sequence[Sample], logprobs_S: Tensor, measured: dict[str, Tensor]) -> Tensor | None:
        """For each trained token, its divergence from the reference."""
        return None

    def demonstrations(self) -> list[Sample]:
        """What one optimiser step imitates."""
        return []

    def metrics(self) -> dict[str, float]:
        return {} if self.phase.guidance.kind == "none" else {"guidance_coefficient": self.coefficient}

    def state(self) -> dict[str, dict[str, Any]]:
        return {}


class RefKl(Guidance):
    """The KL divergence from the reference, over the whole vocabulary."""

    def divergences(self, samples: Sequence[Sample]) -> dict[str, Divergence]:
        return {"reference": Divergence(self.reference, samples, kl_divergence)} if self.reference else {}

    def penalty(self, samples: Sequence[Sample], logprobs_S: Tensor, measured: dict[str, Tensor]) -> Tensor | None:
        return measured.get("reference")


class KlPenalty(Guidance):
    """GRPO's estimate of the divergence, from the sampled tokens alone."""

    def penalty(self, samples: Sequence[Sample], logprobs_S: Tensor, measured: dict[str, Tensor]) -> Tensor | None:
        if self.reference is None:
            return None
        return sampled_kl(logprobs_S, self.reference(samples, self.phase.temperature).logprobs_S)


class DataBc(Guidance):
    """Imitates worked solutions in every optimiser step."""

    def __init__(self, context: PhaseContext) -> None:
        super().__init__(context)
        if not (solved := [problem for problem in context.demonstrations if problem.has_target]):
            raise InputError(f"Phase {self.phase.name!r} imitates worked solutions, and no row has one. Set data.sft.")
        self.solved, self.chat = Stream(solved, context.seed + 1), context.chat

    def demonstrations(self) -> list[Sample]:
        settings = self.phase.guidance
        assert isinstance(settings, parts.DataBcGuidance)
        return demonstrations(self.solved.take(settings.batch_size), self.chat) if self.coefficient else []

    def state(self) -> dict[str, dict[str, Any]]:
        return {"demonstrations": self.solved.taken}


GUIDANCE = {"none": Guidance, "refkl": RefKl, "kl-penalty": KlPenalty, "databc": DataBc}

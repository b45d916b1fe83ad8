"""The terms that hold the policy near a reference model or near demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from nudgeflow.algorithms.imitation import demonstrations
from nudgeflow.config import parts
from nudgeflow.config.training import Phase
from nudgeflow.explore.stream import Stream
from nudgeflow.models.chat import Chat
from nudgeflow.models.sample import Sample
from nudgeflow.models.scorer import Divergence, Scorer
from nudgeflow.objectives.guidance import guidance_coefficient, kl_divergence, sampled_kl


@dataclass
class Guidance:
    """Adds nothing. Each kind overrides the part that it uses."""

    phase: Phase
    reference: Scorer | None
    solved: Stream | None  # the problems that have a solution to imitate
    coefficient: float = 0.0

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

    def demonstrations(self, chat: Chat) -> list[Sample]:
        """What one optimiser step imitates."""
        return []


class RefKl(Guidance):
    def divergences(self, samples: Sequence[Sample]) -> dict[str, Divergence]:
        return {"reference": Divergence(self.reference, samples, kl_divergence)} if self.reference else {}

    def penalty(self, samples: Sequence[Sample], logprobs_S: Tensor, measured: dict[str, Tensor]) -> Tensor | None:
        return measured.get("reference")


class KlPenalty(Guidance):
    def penalty(self, samples: Sequence[Sample], logprobs_S: Tensor, measured: dict[str, Tensor]) -> Tensor | None:
        if self.reference is None:
            return None
        return sampled_kl(logprobs_S, self.reference(samples, self.phase.temperature).logprobs_S)


class DataBc(Guidance):
    def demonstrations(self, chat: Chat) -> list[Sample]:
        settings = self.phase.guidance
        assert isinstance(settings, parts.DataBcGuidance)
        return demonstrations(self.solved.take(settings.batch_size), chat) if self.solved and self.coefficient else []


GUIDANCE = {"none": Guidance, "refkl": RefKl, "kl-penalty": KlPenalty, "databc": DataBc}

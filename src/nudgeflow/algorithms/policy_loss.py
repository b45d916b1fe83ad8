"""A phase's policy loss, with what it needs besides advantages. objectives/ has the formulas."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from nudgeflow.config import parts
from nudgeflow.models.sample import Sample
from nudgeflow.models.scorer import Divergence, Scorer
from nudgeflow.objectives.guidance import jensen_shannon
from nudgeflow.objectives.losses import loss_function


class PolicyLoss:
    """One that scales with the advantage, as all of the policy-gradient family do."""

    def __init__(self, settings: parts.Loss, teacher: Scorer | None) -> None:
        self.settings: Any = settings
        self.teacher, self.function = teacher, loss_function(settings)

    def acts_without_advantage(self, sample: Sample, first_update: bool) -> bool:
        """Whether a sample gives a gradient even if its advantages are all zero."""
        return False

    def divergences(self, samples: Sequence[Sample]) -> dict[str, Divergence]:
        return {}


class RegressionLoss(PolicyLoss):
    def acts_without_advantage(self, sample: Sample, first_update: bool) -> bool:
        """It also pulls a log-ratio back to zero."""
        return not first_update or (sample.corrected and self.settings.anchor == "const")


class DistillationLoss(PolicyLoss):
    def acts_without_advantage(self, sample: Sample, first_update: bool) -> bool:
        return True

    def divergences(self, samples: Sequence[Sample]) -> dict[str, Divergence]:
        assert self.teacher is not None
        measure = partial(jensen_shannon, teacher_share=self.settings.teacher_share)
        return {"teacher": Divergence(self.teacher, [each.teacher_view or each for each in samples], measure)}


class UsersLoss(PolicyLoss):
    def acts_without_advantage(self, sample: Sample, first_update: bool) -> bool:
        return not self.settings.scales_with_advantage


def make_policy_loss(settings: parts.Loss, teacher: Scorer | None) -> PolicyLoss:
    special = {"regression": RegressionLoss, "distill": DistillationLoss, "custom": UsersLoss}
    return special.get(settings.kind, PolicyLoss)(settings, teacher)

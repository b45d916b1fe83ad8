"""Turns graded rollouts into examples: each token with its advantage and its old log-probability."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nudgeflow.config import parts
from nudgeflow.config.training import Phase
from nudgeflow.explore.rollout import Group, Rollout, Source
from nudgeflow.models.packing import Span
from nudgeflow.objectives import advantages
from nudgeflow.training.critic import Critic
from nudgeflow.training.job import Metrics
from nudgeflow.training.learner import Learner
from nudgeflow.training.scorer import Scorer


@dataclass(eq=False)
class Example:
    """The trained tokens (T) of one rollout."""

    rollout: Rollout
    span: Span
    sampled_T: Tensor  # the sampler's log-probabilities; NaN where a judge wrote
    advantages_T: Tensor
    old_T: Tensor | None = None  # None while the weights are still those that sampled

    @classmethod
    def of(cls, rollout: Rollout) -> "Example":
        sampled_T = torch.tensor(rollout.logprobs[rollout.replayed :])
        return cls(rollout, rollout.span, sampled_T, torch.zeros_like(sampled_T))

    @property
    def corrected(self) -> bool:
        return Source.CORRECTOR in self.rollout.sources


class Credit:
    def __init__(self, phase: Phase, learner: Learner, critic: Critic | None, teacher: Scorer | None) -> None:
        self.phase, self.learner, self.critic, self.teacher = phase, learner, critic, teacher

    def assign(self, groups: Sequence[Group], step: int) -> tuple[list[list[Example]], Metrics]:
        grouped = [[Example.of(rollout) for rollout in group] for group in groups]
        examples = [example for group in grouped for example in group]
        metrics = self._apply_critic(self.critic, examples) if self.critic and examples else {}
        settings = self.phase.advantage
        if isinstance(settings, parts.TeacherAdvantage) and self.teacher:
            scores = self.learner.score(self.teacher, [each.span for each in examples], self.phase.temperature)
            for example, (teacher_T, _) in zip(examples, scores, strict=True):
                example.advantages_T = advantages.teacher_advantages(teacher_T, example.sampled_T, settings.limit)
        elif not isinstance(settings, parts.GaeAdvantage | parts.NoAdvantage):
            for group in grouped:
                for example, advantage in zip(group, self._within_group(group, step), strict=True):
                    example.advantages_T.fill_(advantage)
        return grouped, metrics

    def appraise(self, spans: Sequence[Span]) -> list[Tensor]:
        """The critic's value before each token of the spans."""
        assert self.critic is not None
        scores = self.learner.score(self.learner.policy, spans, 1.0, features=True)
        return self.learner.world.from_main(self.critic.values([features for _, features in scores]))

    def _rewards(self, examples: Sequence[Example]) -> Tensor:
        rollouts, share = [example.rollout for example in examples], self.phase.overlong_share
        return torch.tensor(
            [each.reward + advantages.overlong_penalty(len(each.tokens), each.limit, share) for each in rollouts]
        )

    def _within_group(self, group: list[Example], step: int) -> Tensor:
        rewards_G, settings = self._rewards(group), self.phase.advantage
        if isinstance(settings, parts.GroupAdvantage):
            return advantages.group_advantages(rewards_G, settings.normalise)
        control_G = torch.tensor([not example.rollout.assisted for example in group])
        if isinstance(settings, parts.MentorAdvantage):
            return advantages.mentor_advantages(rewards_G, control_G, step, settings)
        assert isinstance(settings, parts.ControlAdvantage)
        return advantages.control_advantages(rewards_G, control_G, settings)

    def _apply_critic(self, critic: Critic, examples: list[Example]) -> Metrics:
        """Value every token and train the critic; under GAE, also set the advantages."""
        spans, settings = [example.span for example in examples], self.phase.advantage
        scores = self.learner.score(self.learner.policy, spans, self.phase.temperature, features=True)
        features = [rows for _, rows in scores]
        values = self.learner.world.from_main(critic.values(features))  # so that all ranks choose alike
        values_BT = pad_sequence(values, batch_first=True)
        mask_BT = pad_sequence([torch.ones(len(span), dtype=torch.bool) for span in spans], batch_first=True)
        discounts = settings if isinstance(settings, parts.GaeAdvantage) else parts.GaeAdvantage()
        advantages_BT, targets_BT = advantages.gae(values_BT, self._rewards(examples), mask_BT, discounts)
        whitened_BT = advantages.whiten(advantages_BT, mask_BT)
        for row, (example, (logprobs_T, _)) in enumerate(zip(examples, scores, strict=True)):
            example.old_T, example.rollout.values_T = logprobs_T, values[row]
            if isinstance(settings, parts.GaeAdvantage):
                example.advantages_T = whitened_BT[row, : len(example.span)]
        return critic.learn(features, values_BT[mask_BT], targets_BT[mask_BT])

"""What an algorithm receives and returns: graded episodes in, samples with advantages out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nudgeflow.config.parts import GaeAdvantage
from nudgeflow.explore.episode import Episode, Group
from nudgeflow.models.sample import Sample
from nudgeflow.objectives.advantages import gae, overlong_penalty


class Estimate(NamedTuple):
    """What the critic's pass over an episode gives, for each trained token."""

    logprobs_T: Tensor
    values_T: Tensor


@dataclass(frozen=True)
class Batch:
    """The episodes of one step that are trained on."""

    groups: Sequence[Group]
    step: int
    overlong_share: float = 0.0
    estimates: Mapping[Episode, Estimate] = field(default_factory=dict)  # if the phase has a critic
    teacher_logprobs: Sequence[Tensor] = ()  # of each of `samples`, if the algorithm has a teacher

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    @property
    def samples(self) -> list[Sample]:
        return [sample for episode in self.episodes for sample in episode.samples]

    def gae(self, discounts: GaeAdvantage) -> tuple[Tensor, Tensor, Tensor]:
        """The advantages and value targets of the episodes, and their mask. An episode is rewarded at its end."""
        values = [self.estimates[episode].values_T for episode in self.episodes]
        mask_BT = pad_sequence([torch.ones(len(each), dtype=torch.bool) for each in values], batch_first=True)
        return *gae(pad_sequence(values, batch_first=True), self.rewards(self.episodes), mask_BT, discounts), mask_BT

    def rewards(self, episodes: Sequence[Episode]) -> Tensor:
        """With the penalty for each action that comes close to its limit."""
        share = self.overlong_share
        penalties = [sum(overlong_penalty(len(t.tokens), t.limit, share) for t in each.turns) for each in episodes]
        return torch.tensor([each.reward + penalty for each, penalty in zip(episodes, penalties, strict=True)])


class Algorithm:
    """Gives each trained token an advantage. Override `score_group`, or `advantages` to see the whole batch."""

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        """One advantage for each episode of the group."""
        raise NotImplementedError(f"{type(self).__name__} must override score_group or advantages.")

    def advantages(self, batch: Batch) -> Iterable[Tensor]:
        """For each of `batch.episodes`: one advantage, or one for each trained token."""
        return [each for group in batch.groups for each in self.score_group(batch.rewards(group), group, batch.step)]

    def samples(self, batch: Batch) -> list[list[Sample]]:
        """The samples of each group."""
        advantages = dict(zip(batch.episodes, self.advantages(batch), strict=True)) if batch.groups else {}
        return [
            [sample for each in group for sample in self.samples_of(each, advantages[each], batch.estimates.get(each))]
            for group in batch.groups
        ]

    def samples_of(self, episode: Episode, advantage: Tensor, estimate: Estimate | None) -> list[Sample]:
        lengths = [len(sample) for sample in episode.samples]
        # A copy, since sending a view to another rank would send the whole batch's tensor with each sample.
        advantages = advantage.expand(sum(lengths)).clone().split(lengths)
        olds = estimate.logprobs_T.split(lengths) if estimate else [None] * len(lengths)
        rows = zip(episode.samples, advantages, olds, strict=True)
        return [replace(sample, advantages_T=advantages_T, old_T=old_T) for sample, advantages_T, old_T in rows]

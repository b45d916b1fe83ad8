"""The built-in algorithms, one for each kind of `advantage` in the settings."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nudgeflow.algorithms.base import Algorithm, Batch, Estimate
from nudgeflow.algorithms.critic import gae_of
from nudgeflow.config import parts
from nudgeflow.config.training import Phase
from nudgeflow.errors import InputError
from nudgeflow.explore.episode import Episode, Group
from nudgeflow.models.chat import Chat
from nudgeflow.models.sample import Sample
from nudgeflow.objectives import advantages
from nudgeflow.rewards.base import ROUNDING
from nudgeflow.system.plugins import load_plugin

Logprobs = Callable[[Sequence[Sample]], list[Tensor]]  # of each sample's trained tokens, under a frozen model

_HINT = "{prompt}\n\nThis is known to be right:\n{reference}\n\nNow answer in your own words."


def make_algorithm(phase: Phase, chat: Chat, teacher: Logprobs) -> Algorithm:
    match settings := phase.advantage:
        case parts.GroupAdvantage():
            return GroupBaseline(settings)
        case parts.ControlAdvantage():
            return ControlBaseline(settings)
        case parts.MentorAdvantage():
            return MentorBaseline(settings)
        case parts.GaeAdvantage():
            return CriticBaseline(settings)
        case parts.TeacherAdvantage():
            return TeacherBaseline(settings, teacher)
        case parts.RejectionAdvantage():
            return RejectionSampling(settings)
        case parts.NoAdvantage():
            return Distillation(chat, phase.shows_solution)
        case parts.Plugin():
            return UsersAlgorithm(settings, phase)


@dataclass
class GroupBaseline(Algorithm):
    """GRPO and its family: an episode is compared with the others of its problem."""

    settings: parts.GroupAdvantage

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        return advantages.group_advantages(rewards_G, self.settings.normalise)


@dataclass
class ControlBaseline(Algorithm):
    """MInTRL: an episode is compared with those of its problem that had no help."""

    settings: parts.ControlAdvantage

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        return advantages.control_advantages(rewards_G, _controls(group), self.settings)


@dataclass
class MentorBaseline(Algorithm):
    settings: parts.MentorAdvantage

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        return advantages.mentor_advantages(rewards_G, _controls(group), step, self.settings)


def _controls(group: Group) -> Tensor:
    return torch.tensor([not episode.assisted for episode in group])


@dataclass
class CriticBaseline(Algorithm):
    """PPO: each token is compared with the critic's value before it."""

    settings: parts.GaeAdvantage

    def advantages(self, batch: Batch) -> Iterable[Tensor]:
        advantages_BT, _, mask_BT = gae_of(batch, self.settings)
        return advantages.whiten(advantages_BT, mask_BT)[mask_BT].split(mask_BT.sum(1).tolist())


@dataclass
class TeacherBaseline(Algorithm):
    """On-policy distillation: a token is good if the teacher finds it likelier than the policy did."""

    settings: parts.TeacherAdvantage
    teacher: Logprobs

    def advantages(self, batch: Batch) -> Iterable[Tensor]:
        samples = [sample for episode in batch.episodes for sample in episode.samples]
        teacher_S, own_S = torch.cat(self.teacher(samples)), torch.cat([sample.sampled_T for sample in samples])
        advantages_S = advantages.teacher_advantages(teacher_S, own_S, self.settings.limit)
        return advantages_S.split([episode.length for episode in batch.episodes])


@dataclass
class RejectionSampling(Algorithm):
    """Keeps each problem's good episodes, each wording once, and forgets the others."""

    settings: parts.RejectionAdvantage

    def samples(self, batch: Batch) -> list[list[Sample]]:
        return [
            [sample for each in self._kept(group) for sample in self.samples_of(each, torch.tensor(1.0), None)]
            for group in batch.groups
        ]

    def _kept(self, group: Group) -> Group:
        least = self.settings.min_reward
        good = [each for each in group if (each.correct if least is None else each.reward >= least - ROUNDING)]
        distinct = {tuple(turn.tokens for turn in each.turns): each for each in good}
        return sorted(distinct.values(), key=lambda each: -each.reward)[: self.settings.keep]


@dataclass
class Distillation(Algorithm):
    """OPSD: no advantage, as the loss follows a teacher, which may be shown the solution."""

    chat: Chat
    show_solution: bool

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        return torch.zeros_like(rewards_G)

    def samples_of(self, episode: Episode, advantage: Tensor, estimate: Estimate | None) -> list[Sample]:
        view = self._with_solution(episode) if self.show_solution else None
        return [replace(sample, teacher_view=view) for sample in super().samples_of(episode, advantage, estimate)]

    def _with_solution(self, episode: Episode) -> Sample | None:
        """None where there is nothing to show, or no room for it."""
        [turn], (*earlier, last) = episode.turns, episode.problem.messages
        if not (known := episode.problem.solution or episode.problem.gold_text):
            return None
        hint = _HINT.format(prompt=last["content"], reference=known)
        [prompt] = self.chat.prompts([[*earlier, {"role": last["role"], "content": hint}]], [episode.problem.tools])
        view = Sample.of(prompt + turn.tokens[: turn.replayed], turn.tokens[turn.replayed :])
        return view if len(view.tokens) <= (self.chat.context_length or math.inf) else None


class UsersAlgorithm(Algorithm):
    """Checks the advantages of an algorithm that the settings name, since a wrong shape might train without a fault."""

    def __init__(self, settings: parts.Plugin, phase: Phase) -> None:
        self.path, self.by_token = settings.path, not phase.needs_one_advantage_a_response
        try:
            self.algorithm = load_plugin(settings.path)(**settings.options)
        except TypeError as error:
            raise InputError(f"The algorithm {self.path} must be a class that takes its options: {error}.") from error
        if not isinstance(self.algorithm, Algorithm):
            raise InputError(f"The algorithm {self.path} must be a subclass of nudgeflow.algorithms.Algorithm.")

    def advantages(self, batch: Batch) -> Iterable[Tensor]:
        given = [torch.as_tensor(each, dtype=torch.float32).detach() for each in self.algorithm.advantages(batch)]
        if len(given) != len(batch.episodes) or not all(map(self._fits, given, batch.episodes)):
            shape = " or one for each trained token" if self.by_token else ", as this loss takes no more"
            raise InputError(f"The algorithm {self.path} must give each episode one finite advantage{shape}.")
        return given

    def _fits(self, advantage: Tensor, episode: Episode) -> bool:
        shapes = [(), (episode.length,)] if self.by_token else [()]
        return advantage.shape in shapes and bool(advantage.isfinite().all())

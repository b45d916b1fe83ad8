"""The built-in algorithms, one for each kind of `advantage` in the settings."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nudgeflow.algorithms import Algorithm, Batch, Estimate
from nudgeflow.config import parts
from nudgeflow.errors import InputError
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.episode import Episode, Group
from nudgeflow.models.sample import Author, Sample
from nudgeflow.models.scorer import Scorer
from nudgeflow.objectives import advantages
from nudgeflow.rewards.base import ROUNDING
from nudgeflow.system.plugins import load_plugin

_HINT = "{prompt}\n\nThis is known to be right:\n{reference}\n\nNow answer in your own words."


class PhaseAlgorithm(Algorithm):
    """An algorithm that builds itself from the phase's `advantage`."""

    teacher: Scorer | None = None  # scores the samples, for `Batch.teacher_logprobs`

    def __init__(self, context: PhaseContext) -> None:
        self.settings: Any = context.phase.advantage


class GroupBaseline(PhaseAlgorithm):
    """GRPO and its family: an episode is compared with the others of its problem."""

    settings: parts.GroupAdvantage

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        return advantages.group_advantages(rewards_G, self.settings.normalise)


class ControlBaseline(PhaseAlgorithm):
    """MInTRL: an episode is compared with those of its problem that had no help."""

    settings: parts.ControlAdvantage

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        return advantages.control_advantages(rewards_G, _controls(group), self.settings)


class Nudge(PhaseAlgorithm):
    """As MInTRL, and each token that a judge replaced is a sample of its own, with the opposite advantage."""

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        return advantages.control_advantages(rewards_G, _controls(group), parts.ControlAdvantage())

    def samples_of(self, episode: Episode, advantage: Tensor, estimate: Estimate | None) -> list[Sample]:
        unsampled_T, opposite_T = torch.tensor([math.nan]), -advantage.reshape(1)
        replaced = [
            Sample(tokens, [len(tokens) - 1], [Author.CORRECTOR], unsampled_T, opposite_T)
            for turn in episode.turns
            for tokens in turn.replaced_paths()
        ]
        return [*super().samples_of(episode, advantage, estimate), *replaced]


class MentorBaseline(PhaseAlgorithm):
    """MENTOR: an episode that was mixed with the teacher counts only if it beats the policy's own."""

    settings: parts.MentorAdvantage

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        return advantages.mentor_advantages(rewards_G, _controls(group), step, self.settings)


def _controls(group: Group) -> Tensor:
    return torch.tensor([not episode.assisted for episode in group])


class CriticBaseline(PhaseAlgorithm):
    """PPO: each token is compared with the critic's value before it."""

    settings: parts.GaeAdvantage

    def advantages(self, batch: Batch) -> Iterable[Tensor]:
        advantages_BT, _, mask_BT = batch.gae(self.settings)
        return advantages.whiten(advantages_BT, mask_BT)[mask_BT].split(mask_BT.sum(1).tolist())


class TeacherBaseline(PhaseAlgorithm):
    """On-policy distillation: a token is good if the teacher finds it likelier than the policy did."""

    settings: parts.TeacherAdvantage

    def __init__(self, context: PhaseContext) -> None:
        super().__init__(context)
        self.teacher = context.load_teacher()

    def advantages(self, batch: Batch) -> Iterable[Tensor]:
        teacher_S, own_S = torch.cat([*batch.teacher_logprobs]), torch.cat([each.sampled_T for each in batch.samples])
        advantages_S = advantages.teacher_advantages(teacher_S, own_S, self.settings.limit)
        return advantages_S.split([episode.length for episode in batch.episodes])


class RejectionSampling(PhaseAlgorithm):
    """Keeps each problem's good episodes, without duplicates, and drops the others."""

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


class Distillation(PhaseAlgorithm):
    """OPSD: no advantage, as the loss follows a teacher, which may be shown the solution."""

    def __init__(self, context: PhaseContext) -> None:
        self.chat, loss = context.chat, context.phase.loss
        self.show_solution = isinstance(loss, parts.DistillLoss) and loss.show_solution

    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        return torch.zeros_like(rewards_G)

    def samples_of(self, episode: Episode, advantage: Tensor, estimate: Estimate | None) -> list[Sample]:
        view = self._with_solution(episode) if self.show_solution else None
        return [replace(sample, teacher_view=view) for sample in super().samples_of(episode, advantage, estimate)]

    def _with_solution(self, episode: Episode) -> Sample | None:
        """The same response after a prompt that shows the solution. None if there is none, or it does not fit."""
        [turn], (*earlier, last) = episode.turns, episode.problem.messages
        if not (known := episode.problem.solution or episode.problem.gold_text):
            return None
        hint = _HINT.format(prompt=last["content"], reference=known)
        [prompt] = self.chat.prompts([[*earlier, {"role": last["role"], "content": hint}]], [episode.problem.tools])
        view = Sample.of(prompt + turn.tokens[: turn.replayed], turn.tokens[turn.replayed :])
        return view if len(view.tokens) <= (self.chat.context_length or math.inf) else None


class CustomAlgorithm(PhaseAlgorithm):
    """Wraps the user's algorithm and checks its advantages, since a wrong shape might train without an error."""

    def __init__(self, context: PhaseContext) -> None:
        settings = context.phase.advantage
        assert isinstance(settings, parts.Plugin)
        self.path, self.by_token = settings.path, not context.phase.needs("response_advantage")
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


ALGORITHMS: dict[str, type[PhaseAlgorithm]] = {
    "group": GroupBaseline,
    "control": ControlBaseline,
    "nudge": Nudge,
    "mentor": MentorBaseline,
    "gae": CriticBaseline,
    "teacher": TeacherBaseline,
    "rejection": RejectionSampling,
    "none": Distillation,
    "custom": CustomAlgorithm,
}

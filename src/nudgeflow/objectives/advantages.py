"""From rewards to advantages."""

import math

import torch
from torch import Tensor

from nudgeflow.config.parts import ControlAdvantage, GaeAdvantage, MentorAdvantage

EPSILON = 1e-6


def _centred(rewards_G: Tensor, among_G: Tensor) -> Tensor:
    """Exactly zero for equal rewards, which the rounding of a plain mean would not guarantee."""
    return (rewards_G[:, None] - rewards_G[among_G]).mean(1)


def group_advantages(rewards_G: Tensor, normalise: bool, among_G: Tensor | None = None) -> Tensor:
    """Rewards less the mean of those in `among_G` (by default all), over their standard deviation if asked."""
    among_G = torch.ones_like(rewards_G, dtype=torch.bool) if among_G is None else among_G
    centred = _centred(rewards_G, among_G)
    return centred / (rewards_G[among_G].std() + EPSILON) if normalise and among_G.sum() > 1 else centred


def control_advantages(rewards_G: Tensor, control_G: Tensor, settings: ControlAdvantage) -> Tensor:
    """MInTRL: the baseline comes from the unassisted rollouts alone."""
    if settings.baseline == "mean":
        return _centred(rewards_G, control_G)
    best = rewards_G[control_G].max()
    soft_value = best + settings.softness * ((rewards_G[control_G] - best) / settings.softness).exp().mean().log()
    return rewards_G - soft_value


def mentor_advantages(rewards_G: Tensor, control_G: Tensor, step: int, settings: MentorAdvantage) -> Tensor:
    """Mixed rollouts count only when they beat the policy's own, with a weight that decays on a cosine."""
    weight = (1 + math.cos(math.pi * min(step / settings.decay_steps, 1))) / 2
    mixed = weight * _centred(rewards_G, control_G).clamp(min=0) / settings.reward_range
    return torch.where(control_G, group_advantages(rewards_G, normalise=True, among_G=control_G), mixed)


def gae(values_BT: Tensor, rewards_B: Tensor, mask_BT: Tensor, settings: GaeAdvantage) -> tuple[Tensor, Tensor]:
    """Advantages and value targets, for a reward at each response's last token."""
    values_BT = torch.where(mask_BT, values_BT, 0.0)
    errors_BT = settings.gamma * torch.nn.functional.pad(values_BT[:, 1:], (0, 1)) - values_BT
    errors_BT[torch.arange(len(rewards_B)), mask_BT.sum(1) - 1] += rewards_B
    advantages_BT = discounted_sums(errors_BT, settings.gamma * settings.lam)
    return advantages_BT, advantages_BT + values_BT


def step_gae(rewards: list[float], values: list[float], last_value: float, settings: GaeAdvantage) -> list[float]:
    """The advantages of an episode with a reward at each step. `last_value` is that of what a limit cut off."""
    advantages, running = [], 0.0
    for reward, value, following in reversed(list(zip(rewards, values, [*values[1:], last_value], strict=True))):
        running = reward + settings.gamma * following - value + settings.gamma * settings.lam * running
        advantages.append(running)
    return advantages[::-1]


def discounted_sums(terms_BT: Tensor, discount: float) -> Tensor:
    """At each t, the sum over k >= t of discount^(k - t) times term k. Each pass doubles the reach."""
    sums_BT, reach = terms_BT, 1
    while reach < terms_BT.shape[1]:
        sums_BT = sums_BT + discount**reach * torch.nn.functional.pad(sums_BT[:, reach:], (0, reach))
        reach *= 2
    return sums_BT


def whiten(advantages_BT: Tensor, mask_BT: Tensor) -> Tensor:
    valid = advantages_BT[mask_BT]
    if len(valid) < 2:
        return advantages_BT
    return torch.where(mask_BT, (advantages_BT - valid.mean()) / (valid.std() + EPSILON), 0.0)


def teacher_advantages(teacher_logprobs_T: Tensor, own_logprobs_T: Tensor, limit: float) -> Tensor:
    """On-policy distillation: how much likelier the teacher finds each token. Zero for one not sampled (NaN)."""
    return (teacher_logprobs_T - own_logprobs_T).nan_to_num(0.0).clamp(-limit, limit)


def overlong_penalty(length: int, max_length: int, share: float) -> float:
    """DAPO: 0 until the last `share` of the length limit, then falling to -1."""
    buffer = share * max_length
    return min(0.0, (max_length - buffer - length) / buffer) if buffer else 0.0


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - targets) ** 2, (clipped - targets) ** 2).mean()

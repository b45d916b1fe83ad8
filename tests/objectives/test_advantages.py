import math
from statistics import fmean, stdev

import pytest
import torch
from seeds import seed

from nudgeflow.config import parts
from nudgeflow.objectives import advantages

REWARDS = [1.0, 0.0, 0.25, 0.0, 1.0, 0.1]
CONTROL = [True] * 4 + [False] * 2
REWARDS_G, CONTROL_G, OWN = torch.tensor(REWARDS), torch.tensor(CONTROL), REWARDS[:4]


def close(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("normalise", [True, False])
def test_group(normalise):
    scale = stdev(REWARDS) + 1e-6 if normalise else 1
    expected = [(reward - fmean(REWARDS)) / scale for reward in REWARDS]
    assert advantages.group_advantages(REWARDS_G, normalise).tolist() == close(expected)


@pytest.mark.parametrize("size", [1, 3, 7])
def test_equal_rewards_give_exactly_zero(size):
    rewards_G, control_G = torch.full((size,), 0.1), torch.ones(size, dtype=torch.bool)
    assert not advantages.group_advantages(rewards_G, True).any()
    assert not advantages.mentor_advantages(rewards_G, control_G, 0, parts.MentorAdvantage()).any()
    for baseline in ("mean", "soft"):
        assert not advantages.control_advantages(rewards_G, control_G, parts.ControlAdvantage(baseline=baseline)).any()


@pytest.mark.parametrize(
    ("settings", "baseline"),
    [
        ({}, fmean(OWN)),
        ({"baseline": "soft"}, 0.5 * math.log(fmean(math.exp(reward / 0.5) for reward in OWN))),
        ({"baseline": "soft", "softness": 1e-4}, 1 + 1e-4 * math.log(1 / 4)),
    ],
)
def test_the_mintrl_baseline_comes_from_the_controls_alone(settings, baseline):
    found = advantages.control_advantages(REWARDS_G, CONTROL_G, parts.ControlAdvantage(**settings))
    assert found.tolist() == close([reward - baseline for reward in REWARDS])


def test_a_rescue_counts_in_full_when_every_control_failed():
    found = advantages.control_advantages(torch.tensor([0.0] * 5 + [1.0]), CONTROL_G, parts.ControlAdvantage())
    assert found.tolist() == [0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(("step", "alpha"), [(0, 1), (30, (1 + 0.5**0.5) / 2), (60, 0.5), (120, 0), (200, 0)])
def test_mentor(step, alpha):
    expected = [
        (reward - fmean(OWN)) / (stdev(OWN) + 1e-6) if control else alpha * max(reward - fmean(OWN), 0) / 2
        for reward, control in zip(REWARDS, CONTROL, strict=True)
    ]
    found = advantages.mentor_advantages(REWARDS_G, CONTROL_G, step, parts.MentorAdvantage(reward_range=2))
    assert found.tolist() == close(expected)


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.99, 0.95), (0.5, 0), (0, 1)])
def test_gae_and_whitening(gamma, lam):
    lengths, rewards = [11, 1, 4], [1.0, 0.5, -1.0]
    values_BT = torch.randn(3, 11, generator=torch.Generator().manual_seed(seed()))  # the padding holds noise
    mask_BT = torch.arange(11) < torch.tensor(lengths)[:, None]
    expected, targets = [], []
    for values, length, reward in zip(values_BT.tolist(), lengths, rewards, strict=True):
        row, advantage = [], 0.0
        for t in reversed(range(length)):
            ahead = reward if t == length - 1 else gamma * values[t + 1]
            advantage = ahead - values[t] + gamma * lam * advantage
            row.insert(0, advantage)
        expected += row
        targets += [row[t] + values[t] for t in range(length)]

    settings = parts.GaeAdvantage(gamma=gamma, lam=lam)
    advantages_BT, targets_BT = advantages.gae(values_BT, torch.tensor(rewards), mask_BT, settings)
    assert advantages_BT[mask_BT].tolist() == close(expected)
    assert targets_BT[mask_BT].tolist() == close(targets)
    whitened = [(each - fmean(expected)) / stdev(expected) for each in expected]
    assert advantages.whiten(advantages_BT, mask_BT)[mask_BT].tolist() == close(whitened)


def test_a_lone_token_has_no_variance_and_is_not_whitened():
    assert advantages.whiten(torch.tensor([[0.5]]), torch.tensor([[True]])).tolist() == [[0.5]]


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    values = torch.tensor([0.2, 0.9, -0.9], requires_grad=True)
    loss = advantages.value_loss(values, torch.zeros(3), torch.ones(3), clip=0.5)
    assert loss.item() == close(0.5 * fmean([0.8**2, 0.5**2, 1.9**2]))
    assert torch.autograd.grad(loss, values)[0].tolist() == close([-0.8 / 3, 0, -1.9 / 3])


def test_the_teachers_advantage_is_a_bounded_log_ratio():
    teacher_T, own_T = torch.tensor([[-1.0, -30.0, -0.5, -1.0], [-3.0, -1.0, -20.0, math.nan]])
    assert advantages.teacher_advantages(teacher_T, own_T, 10).tolist() == [2, -10, 10, 0]


@pytest.mark.parametrize(("length", "penalty"), [(1, 0), (16384, 0), (18432, -0.5), (20480, -1)])
def test_the_overlong_penalty_with_dapos_lengths(length, penalty):
    assert advantages.overlong_penalty(length, 20480, 4096 / 20480) == close(penalty)
    assert advantages.overlong_penalty(length, 20480, 0) == 0

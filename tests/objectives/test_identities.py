"""What the mathematics promises, checked on a policy small enough to enumerate: three tokens, of three kinds."""

import itertools

import pytest
import torch
from seeds import seed

from nudgeflow.config import parts
from nudgeflow.objectives import LossInputs, Totals
from nudgeflow.objectives.losses import forward_trace, loss_function

LENGTH, KINDS, STOP = 3, 3, 0
PREFIXES = [each for n in range(LENGTH) for each in itertools.product(range(1, KINDS), repeat=n)]
RESPONSES = [(*each, last) for each in PREFIXES for last in range(KINDS) if last == STOP or len(each) == LENGTH - 1]
UNCLIPPED = {"factor_clip": 1e9, "trace_clip": (0, 1e9), "delta": 2}

generator = torch.Generator().manual_seed(seed())
OLD, DRIFT = torch.randn(2, len(PREFIXES), KINDS, generator=generator, dtype=torch.float64)
REWARDS = torch.rand(len(RESPONSES), generator=generator, dtype=torch.float64)


def logprobs(logits, response):
    table = logits.log_softmax(1)
    return torch.stack([table[PREFIXES.index(response[:t]), token] for t, token in enumerate(response)])


def exact_gradient(logits):
    """Of minus the expected reward."""
    logits = logits.clone().requires_grad_()
    chances = torch.stack([logprobs(logits, response).sum().exp() for response in RESPONSES])
    assert chances.sum().item() == pytest.approx(1)
    return torch.autograd.grad(-chances @ REWARDS, logits)[0]


def expected_gradient(settings, logits, baseline=0.4):
    """Of a loss, over the responses of the old policy. No reduction divides by anything."""
    logits, total = logits.clone().requires_grad_(), 0
    for response, reward in zip(RESPONSES, REWARDS, strict=True):
        old_BT = logprobs(OLD, response)[None]
        mask_BT = torch.ones_like(old_BT, dtype=torch.bool)
        advantages_BT = torch.full_like(old_BT, reward - baseline)
        inputs = LossInputs(logprobs(logits, response)[None], old_BT, advantages_BT, mask_BT, ~mask_BT, Totals(1, 1, 1))
        total = total + old_BT.sum().exp() * loss_function(settings)(inputs).loss
    return torch.autograd.grad(total, logits)[0]


def test_the_unclipped_nfpo_surrogate_over_whole_responses_is_exact_in_value_and_gradient():
    """The sum of (ratio - 1) times trace telescopes to the ratio of the whole response, less 1."""
    logits, surrogate, improvement = (OLD + DRIFT).requires_grad_(), 0, 0
    for response, reward in zip(RESPONSES, REWARDS, strict=True):
        now_T, old_T = logprobs(logits, response), logprobs(OLD, response)
        [trace_T] = forward_trace((now_T - old_T)[None], parts.NfpoLoss(horizon=LENGTH, **UNCLIPPED))
        surrogate = surrogate + old_T.sum().exp() * reward * (((now_T - old_T).exp() - 1) * trace_T).sum()
        improvement = improvement + (now_T.sum().exp() - old_T.sum().exp()) * reward
    torch.testing.assert_close(surrogate, improvement)
    torch.testing.assert_close(torch.autograd.grad(-surrogate, logits)[0], exact_gradient(logits.detach()))


def test_the_unclipped_nfpo_loss_is_the_exact_gradient_at_each_state_weighted_by_the_old_visits():
    """The loss holds the trace constant, as the authors' code does, so nothing corrects for the earlier tokens."""
    settings = parts.NfpoLoss(horizon=LENGTH, **UNCLIPPED)
    gradient, exact = expected_gradient(settings, OLD + DRIFT), exact_gradient(OLD + DRIFT)
    torch.testing.assert_close(gradient[0], exact[0])
    for row, prefix in enumerate(PREFIXES[1:], 1):
        visits = (logprobs(OLD + DRIFT, prefix) - logprobs(OLD, prefix)).sum().exp()
        torch.testing.assert_close(gradient[row] * visits, exact[row])


def test_a_shorter_trace_is_biased():
    gradient = expected_gradient(parts.NfpoLoss(horizon=LENGTH - 1, **UNCLIPPED), OLD + DRIFT)
    assert not torch.allclose(gradient[0], exact_gradient(OLD + DRIFT)[0], atol=1e-4)


def test_uncapped_tic_grpo_is_the_exact_gradient_and_token_ratios_are_not():
    exact = exact_gradient(OLD + DRIFT)
    torch.testing.assert_close(expected_gradient(parts.TicLoss(clip_high=1e9), OLD + DRIFT), exact)
    by_token = expected_gradient(parts.TicLoss(clip_high=1e9, ratio="token"), OLD + DRIFT)
    assert not torch.allclose(by_token, exact, atol=1e-3)


@pytest.mark.parametrize("divergence", ["tv", "kl"])
def test_nfpo_with_a_horizon_of_one_is_dppo(divergence):
    shared = {"delta": 0.1, "divergence": divergence, "reduction": "token"}
    nfpo = expected_gradient(parts.NfpoLoss(horizon=1, **shared), OLD + DRIFT)
    torch.testing.assert_close(nfpo, expected_gradient(parts.DppoLoss(ratio_cap=1e9, **shared), OLD + DRIFT))
    assert not torch.allclose(nfpo, expected_gradient(parts.NfpoLoss(horizon=1, **UNCLIPPED), OLD + DRIFT))


@pytest.mark.parametrize("baseline", [0, 0.4])
def test_mintrl_proxy_before_any_update_is_reinforce_with_a_baseline(baseline):
    gradient = expected_gradient(parts.RegressionLoss(beta=0.05, anchor="proxy"), OLD, baseline)
    torch.testing.assert_close(gradient, 2 * 0.05 * exact_gradient(OLD))


@pytest.mark.parametrize("kind", [parts.ClipLoss, parts.DppoLoss, parts.NfpoLoss, parts.TicLoss, parts.FipoLoss])
def test_the_ratio_losses_coincide_before_any_update(kind):
    torch.testing.assert_close(expected_gradient(kind(), OLD), exact_gradient(OLD))

import dataclasses
import math
import random

import pytest
import torch
from objectives.slow_loops import LOSSES, Response, as_inputs, slope
from seeds import seed

from nudgeflow.config import parts
from nudgeflow.objectives import mismatch_weights, weigh_gradient
from nudgeflow.objectives.losses import forward_trace, loss_function

MAX_LENGTH = 12
SETTINGS = [
    parts.ClipLoss(),
    parts.ClipLoss(reduction="sequence", dual_clip=None),
    parts.ClipLoss(reduction="max-length", clip_high=0.28),
    parts.GspoLoss(),
    parts.GspoLoss(clip_low=0.03, clip_high=0.05),
    parts.DppoLoss(),
    parts.DppoLoss(divergence="kl", delta=0.05, ratio_cap=2, reduction="max-length"),
    parts.NfpoLoss(),
    parts.NfpoLoss(horizon=3, trace_clip=(0.1, 5), reduction="token"),
    parts.NfpoLoss(horizon=50, factor_clip=1.1, divergence="kl", delta=0.05, reduction="sequence"),
    parts.TicLoss(),
    parts.TicLoss(reduction="token"),
    parts.TicLoss(ratio="token"),
    parts.TicLoss(clip="ppo"),
    parts.FipoLoss(),
    parts.FipoLoss(two_sided=True, half_life=2),
    parts.RegressionLoss(beta=0.1),
    parts.RegressionLoss(beta=0.1, anchor="proxy"),
]
each_loss = pytest.mark.parametrize(
    "settings", SETTINGS, ids=lambda each: "-".join(map(str, [each.kind, *each.model_dump(exclude_unset=True)]))
)


def random_responses(number):
    """From almost on-policy to far off it, so that every clip and mask is met on both sides."""
    rng, responses = random.Random(seed(number)), []
    for drift in (1e-4, 0.05, 0.3, 2.0):
        for sign in (1, -1):
            old = [-0.05 - rng.expovariate(0.6) for _ in range(rng.randint(1, 9))]
            now = [min(each + rng.gauss(0, drift), -0.01) for each in old]
            corrected = tuple(t for t in range(len(old)) if rng.random() < 0.3)
            responses.append(Response(now, old, sign * rng.uniform(0.1, 2), corrected))
    once, twice = [-1.0, -2.0, -0.5], [-1.0, -2.0, -0.5]
    return [*responses, Response(once, [-4.0, -2.1, -0.6], -1.0), Response(twice, [-4.0, -3.5, -0.6], -1.0)]


def value_and_gradient(settings, inputs):
    loss = loss_function(settings)(inputs).loss
    return loss.item(), torch.autograd.grad(loss, inputs.logprobs_BT)[0]


@each_loss
@pytest.mark.parametrize("number", range(3))
def test_value_and_gradient_equal_the_slow_loop(settings, number):
    responses = random_responses(number)

    def slow(responses):
        return LOSSES[settings.kind](responses, settings, MAX_LENGTH)

    value, gradient_BT = value_and_gradient(settings, as_inputs(responses, MAX_LENGTH))
    assert value == pytest.approx(slow(responses), rel=1e-6)
    for row, response in enumerate(responses):
        slopes = [slope(slow, responses, row, t) for t in range(len(response))]
        assert gradient_BT[row, : len(response)].tolist() == pytest.approx(slopes, rel=1e-4, abs=1e-7)


@each_loss
def test_padding_gets_no_loss_whatever_it_holds(settings):
    responses = random_responses(0)
    clean, dirty = as_inputs(responses, MAX_LENGTH), as_inputs(responses, MAX_LENGTH, padding=-7.0)
    (value, gradient_BT), (same_value, same_gradient_BT) = (value_and_gradient(settings, x) for x in (clean, dirty))
    assert same_value == pytest.approx(value)
    torch.testing.assert_close(same_gradient_BT, gradient_BT)
    assert not same_gradient_BT[~dirty.mask_BT].any()


@each_loss
def test_micro_batches_add_up_to_the_step(settings):
    responses = random_responses(1)
    pieces = [as_inputs(piece, MAX_LENGTH, whole_step=responses) for piece in (responses[:3], responses[3:])]
    whole, _ = value_and_gradient(settings, as_inputs(responses, MAX_LENGTH))
    assert sum(value_and_gradient(settings, piece)[0] for piece in pieces) == pytest.approx(whole)


@each_loss
@pytest.mark.parametrize("drift", [-3.0, -0.02, 0.02, 3.0])
def test_ratios_over_8000_tokens_stay_finite(settings, drift):
    responses = [Response([-4.0 + drift] * 8000, [-4.0] * 8000, advantage) for advantage in (1.0, -1.0)]
    inputs = as_inputs(responses, 8000, dtype=torch.float32)
    output = loss_function(settings)(inputs)
    [gradient_BT] = torch.autograd.grad(output.loss, inputs.logprobs_BT)
    assert output.loss.isfinite() and gradient_BT.norm().isfinite()
    assert all(values.isfinite().all() for values in output.metrics.values())


@each_loss
def test_certain_and_impossible_tokens_stay_finite(settings):
    responses = [Response([0.0, -200.0, 0.0], [0.0, 0.0, -200.0], advantage) for advantage in (1.0, -1.0)]
    value, gradient_BT = value_and_gradient(settings, as_inputs(responses, 3, dtype=torch.float32))
    assert math.isfinite(value) and gradient_BT.isfinite().all()


@pytest.mark.parametrize(("anchor", "loss", "gradient"), [("proxy", 0.5625, -0.15), ("const", 1.2321, -0.222)])
def test_mintrl_worked_values(anchor, loss, gradient):
    response = Response([-3.0, -1.0], [-3.0, -1.0], 1 - 0.25, corrected=(0, 1))
    value, gradient_BT = value_and_gradient(parts.RegressionLoss(beta=0.1, anchor=anchor), as_inputs([response], 2))
    assert value == pytest.approx(loss)
    assert gradient_BT[0].tolist() == pytest.approx([gradient, gradient])


def test_nfpo_worked_trace():
    trace_BT = forward_trace(torch.tensor([[1.1, 0.9, 5, 0.1, 1.05]]).log(), parts.NfpoLoss(horizon=3))
    assert trace_BT[0].tolist() == pytest.approx([1.2, 1.0, 0.8, 1.05, 1.0], rel=1e-5)


@pytest.mark.parametrize(("ratio", "loss", "gradient"), [(1.1, 0.3025, 0.3025), (1.2, 0.32, 0.0)])
def test_tic_worked_values(ratio, loss, gradient):
    response = Response([-1 + math.log(ratio)] * 2, [-1.0] * 2, -1.0)
    value, gradient_BT = value_and_gradient(parts.TicLoss(), as_inputs([response], 4))
    assert value == pytest.approx(loss)
    assert gradient_BT[0].tolist() == pytest.approx([gradient, gradient])


def test_distillation_is_the_token_mean_of_the_divergence():
    inputs = as_inputs([Response([-1.0] * 2, [-1.0] * 2, 0.0), Response([-1.0], [-1.0], 0.0)], 4)
    divergence_BT = torch.tensor([[1.0, 2.0], [6.0, 99.0]], requires_grad=True)
    loss = loss_function(parts.DistillLoss())(dataclasses.replace(inputs, divergence_BT=divergence_BT)).loss
    assert loss.item() == pytest.approx(3)
    assert torch.autograd.grad(loss, divergence_BT)[0].flatten().tolist() == pytest.approx([1 / 3] * 3 + [0])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("icepop", [0, 0.51, 1, 4.9, 0, 1]), ("truncate", [0.49, 0.51, 1, 2, 2, 1]), ("none", [1] * 6)],
)
def test_mismatch_weights(kind, expected):
    trainer = torch.full((6,), -3.0)
    sampler = trainer - torch.tensor([0.49, 0.51, 1, 4.9, 5.1, math.nan]).log()
    assert mismatch_weights(trainer, sampler, kind).tolist() == pytest.approx(expected, rel=1e-5)


@each_loss
def test_icepop_scales_the_gradient_of_each_token_of_any_loss(settings):
    inputs = as_inputs(random_responses(2), MAX_LENGTH)
    gaps_BT = torch.randn(inputs.mask_BT.shape, generator=torch.Generator().manual_seed(seed()), dtype=torch.float64)
    weights_BT = mismatch_weights(inputs.old_logprobs_BT, inputs.old_logprobs_BT - gaps_BT, "icepop")
    weighted = dataclasses.replace(inputs, logprobs_BT=weigh_gradient(inputs.logprobs_BT, weights_BT))
    [gradient_BT] = torch.autograd.grad(loss_function(settings)(weighted).loss, inputs.logprobs_BT)
    factors = [[k if 0.5 <= k <= 5 else 0 for k in row] for row in gaps_BT.exp().tolist()]
    torch.testing.assert_close(gradient_BT, value_and_gradient(settings, inputs)[1] * gaps_BT.new_tensor(factors))

import math

import pytest
import torch

from nudgeflow.config import parts
from nudgeflow.objectives import guidance

TEACHER, LOGITS = [0.7, 0.2, 0.06, 0.04], [0.3, -1.0, 1.2, 0.1]


def softmax(logits):
    return [math.exp(each) / sum(map(math.exp, logits)) for each in logits]


def kl(first, second):
    return sum(p * math.log(p / q) for p, q in zip(first, second, strict=True))


def jensen_shannon(teacher, policy, share):
    if share in (0, 1):
        return kl(policy, teacher) if share else kl(teacher, policy)
    mixture = [share * t + (1 - share) * p for t, p in zip(teacher, policy, strict=True)]
    return share * kl(teacher, mixture) + (1 - share) * kl(policy, mixture)


def assert_same(fast, slow):
    logits = torch.tensor([LOGITS], dtype=torch.float64, requires_grad=True)
    value = fast(logits.new_tensor([TEACHER]).log(), logits.log_softmax(1))

    def moved(index, by):
        return slow(TEACHER, softmax([each + by * (place == index) for place, each in enumerate(LOGITS)]))

    assert value.item() == pytest.approx(moved(0, 0))
    slopes = [(moved(index, 1e-6) - moved(index, -1e-6)) / 2e-6 for index in range(4)]
    assert torch.autograd.grad(value.sum(), logits)[0][0].tolist() == pytest.approx(slopes, abs=1e-7)


def test_refkl_is_the_forward_kl():
    assert_same(guidance.kl_divergence, kl)


@pytest.mark.parametrize("share", [0, 0.2, 0.5, 1])
def test_jensen_shannon(share):
    assert_same(lambda *both: guidance.jensen_shannon(*both, share), lambda *both: jensen_shannon(*both, share))


def test_the_sampled_kl_averages_to_the_reverse_kl():
    def expectation(reference_NV, policy_NV):
        return (policy_NV.exp() * guidance.sampled_kl(policy_NV, reference_NV)).sum()

    assert_same(expectation, lambda reference, policy: kl(policy, reference))


def test_the_sampled_kl_is_limited_to_ten():
    logprobs = torch.tensor([-200.0, 0.0], requires_grad=True)
    estimate = guidance.sampled_kl(logprobs, torch.tensor([0.0, -200.0]))
    assert estimate.tolist() == [10, 10]
    assert torch.autograd.grad(estimate.sum(), logprobs)[0].isfinite().all()


@pytest.mark.parametrize("kind", [parts.RefKlGuidance, parts.DataBcGuidance])
def test_the_papers_schedule(kind):
    steps = [0, 100_000, 200_000, 300_000, 999_999]
    found = [guidance.guidance_coefficient(kind(), step, 1_000_000) for step in steps]
    assert found == pytest.approx([0.6, 0.6, 0.3, 0, 0])


def test_other_schedules():
    def schedule(settings):
        return [guidance.guidance_coefficient(settings, step, 4) for step in range(4)]

    assert schedule(parts.RefKlGuidance(hold_until=1, off_at=1)) == [0.6] * 4
    assert schedule(parts.RefKlGuidance(hold_until=0.5, off_at=0.5)) == [0.6, 0.6, 0, 0]
    assert schedule(parts.KlPenaltyGuidance()) == [0.001] * 4
    assert schedule(parts.NoGuidance()) == [0] * 4

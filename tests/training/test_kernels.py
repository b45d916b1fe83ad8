"""The hand-written backward passes, against torch's own."""

import numpy as np
import pytest
import torch
from seeds import seed

from nudgeflow.models.attention import BlockedPlan
from nudgeflow.models.prefix_tree import build_tree
from nudgeflow.models.scorer import TokenLogprobs


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_banded_attention_is_attention_to_the_ancestors(dtype, error, window):
    rng, opening = np.random.default_rng(seed(0)), list(range(20))
    tails = [rng.integers(100, 999, length).tolist() for length in (420, 200, 90, 90, *[30] * 12, 3)]
    tree = build_tree([*(opening + tail for tail in tails), opening + tails[0][:150] + [7] * 40])
    plan, size = BlockedPlan(tree, torch.device("cpu")), len(tree.tokens_N)
    assert len(plan.distances_CQP) > 2
    torch.manual_seed(seed(0))
    states = [torch.randn(heads, size, 16).to(dtype).requires_grad_() for heads in (6, 2, 2)]
    ours, slope = plan.attend(0, *states, 0.25, window), torch.randn(size, 6, 16).to(dtype)

    nodes, exact = np.arange(size), [each.detach().double().requires_grad_() for each in states]
    visible = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.ends_N)
    visible &= tree.positions_N[:, None] - tree.positions_N < (window or size)
    options = {"attn_mask": torch.from_numpy(visible), "scale": 0.25, "enable_gqa": True}
    theirs = torch.nn.functional.scaled_dot_product_attention(*exact, **options).transpose(0, 1)
    given = ours, *torch.autograd.grad(ours, states, slope)
    for one, wanted in zip(given, (theirs, *torch.autograd.grad(theirs, exact, slope.double())), strict=True):
        assert (one - wanted).norm() <= error * wanted.norm()


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-3)])
def test_token_logprobs_are_those_of_log_softmax(dtype, error, temperature):
    torch.manual_seed(seed(0))
    logits = 3 * torch.randn(40, 50_000)
    logits[3, 100:] = -torch.inf  # a form's mask
    rows, tokens = torch.tensor([0, 0, 3, 17, 39, 39]), torch.tensor([5, 6, 7, 8, 9, 49_999])
    logits[17, 8] = 20 * temperature + 4 * (temperature < 1)  # so sure that 1 - p is lost in bfloat16
    logits = logits.to(dtype).requires_grad_()
    slopes, exact = torch.tensor([1.0, -2.0, 0.5, 1.0, 3.0, 1.0]), logits.detach().double().requires_grad_()
    ours = TokenLogprobs.apply(logits, rows, tokens, temperature)
    theirs = (exact / temperature).log_softmax(1)[rows, tokens]
    torch.testing.assert_close(ours.double(), theirs, rtol=1e-5, atol=2e-5)
    [given], [wanted] = torch.autograd.grad(ours, logits, slopes), torch.autograd.grad(theirs, exact, slopes.double())
    torch.testing.assert_close(given.double(), wanted, rtol=error, atol=2e-5)

"""`nudge`'s credit for corrections, and the `teacher` judge that reads along with the policy."""

import math
from contextlib import ExitStack

import numpy as np
import pytest
import sums
import torch
from seeds import seed

from nudgeflow.config.parts import NudgeLoss
from nudgeflow.explore import intervention
from nudgeflow.explore.episode import Episode, Turn
from nudgeflow.models.sample import Author
from nudgeflow.objectives import LossInputs, Totals
from nudgeflow.objectives.losses import nudge_loss
from nudgeflow.problem import Problem
from nudgeflow.sampling import Completion
from nudgeflow.training import PhaseInputs
from nudgeflow.training.rl import RlTrainer


@pytest.fixture
def make_trainer(tmp_path, sft, problems):
    with ExitStack() as resources:

        def make(phase, start=sft):
            inputs = PhaseInputs(start=start, reference=sft)
            return RlTrainer(sums.job(tmp_path), phase, problems, sums.LastLineGrader(), resources, inputs)

        yield make


def written(turn, *tokens):
    return turn.extend(Completion(list(tokens), [-1.0] * len(tokens)))


def test_the_first_token_that_a_correction_changes_gets_the_opposite_advantage(make_trainer):
    turn = written(Turn((1, 2), 20), 10, 11, 12).cut(1).insert([11, 22], Author.CORRECTOR)  # a whole step, 11 kept
    turn = written(turn, 13, 14).cut(4)  # a cut with nothing written in its place
    turn = written(turn, 15, 16).cut(5).insert([26], Author.CORRECTOR)
    algorithm = make_trainer(sums.phase("nudge")).algorithm
    whole, *replaced = algorithm.samples_of(Episode(Problem("", ""), (turn,)), torch.tensor(0.5), None)
    assert (whole.tokens, whole.advantages_T.tolist()) == ((1, 2, 10, 11, 22, 13, 15, 26), [0.5] * 6)
    assert [(each.tokens, each.trained, each.advantages_T.tolist()) for each in replaced] == [
        ((1, 2, 10, 11, 12), [4], [-0.5]),
        ((1, 2, 10, 11, 22, 13, 15, 16), [7], [-0.5]),
    ]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_gradient_is_the_formulas_and_does_not_vanish_at_a_confident_mistake(sign):
    logits = torch.tensor([4.0, 0.0, -1.0], requires_grad=True)  # the policy's token, the correction, and another
    logprobs_BT, mask_BT = logits.log_softmax(0)[[1, 0], None], torch.ones(2, 1, dtype=torch.bool)
    advantages_BT = sign * torch.tensor([[1.0], [-1.0]])
    batch = LossInputs(logprobs_BT, logprobs_BT.detach(), advantages_BT, mask_BT, mask_BT, Totals(2, 2, 8))
    loss = nudge_loss(batch, NudgeLoss(weight=2)).loss
    raised, lowered = logits.softmax(0)[[1, 0] if sign > 0 else [0, 1]].tolist()
    assert loss.item() == pytest.approx(-math.log(raised) - math.log(1 - lowered), rel=0.02)
    own, correction, _ = torch.autograd.grad(loss, logits)[0].tolist()
    assert (own > 1.5 and correction < -1.5) if sign > 0 else (own < 0 < correction)


def reviewed(trainer):
    """Greedy, so that no draw depends on how the writing is divided."""
    object.__setattr__(trainer.rollouts.collector, "temperature", 0.0)
    groups = trainer.rollouts.collect(0, np.random.default_rng(seed()))
    return [episode.turns[0] for group in groups for episode in group if episode.assisted]


@pytest.mark.parametrize(("chunk_tokens", "reviews"), [(512, 3), (9, 4)])
def test_reading_along_corrects_what_reviews_of_whole_chunks_would(make_trainer, monkeypatch, chunk_tokens, reviews):
    explore = {"judge": {"kind": "teacher", "min_ratio": 0.5}, "chunk_tokens": chunk_tokens, "reviews": reviews}
    phase = sums.phase("mintrl", explore=explore)
    along = reviewed(make_trainer(phase, start=None))
    monkeypatch.setattr(intervention, "SHORTEST_PIECE", 10**6)
    whole = reviewed(make_trainer(phase, start=None))
    assert [(each.tokens, each.authors, each.reviews) for each in along] == [
        (each.tokens, each.authors, each.reviews) for each in whole
    ]
    cuts = sum(review.accepted is not None for each in along for review in each.reviews)
    assert 0 < sum(each.authors.count(Author.CORRECTOR) for each in along) <= cuts

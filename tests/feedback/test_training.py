"""What the feedback phase takes the gradient of."""

import math

import pytest
import sums
import torch
from transformers import AutoModelForCausalLM

from nudgeflow.algorithms.ratings import Rated
from nudgeflow.config.feedback import FeedbackSettings
from nudgeflow.config.forms import Form
from nudgeflow.config.model import ModelSettings
from nudgeflow.feedback.records import assistant_turn
from nudgeflow.models.loading import load_model
from nudgeflow.problem import Problem
from nudgeflow.sampling import Request, open_engine
from nudgeflow.sampling.grammars import with_grammars
from nudgeflow.training import Job, PhaseInputs
from nudgeflow.training.feedback import FeedbackTrainer, Lessons, train_feedback

TINY, LABELS = ModelSettings(name="builtin:tiny"), Form(choices=["pay", "park", "ship"])
RECORDS = Form(json_schema={"type": "object", "properties": {"n": {"enum": [1, 2]}}, "additionalProperties": False})


def rated(text, score=1.0, correction=None, prompt="?", is_whole=True):
    turns = (each and assistant_turn(each) for each in (text, correction))
    return Rated(Problem(prompt, prompt, "dialogue"), next(turns), score, next(turns), is_whole)


def trainer(tmp_path, rows, form=LABELS, old=(), budget=None, **settings):
    job = Job(model=TINY, output=tmp_path, compute=sums.EXACT.model_copy(update={"token_budget": budget}))
    return FeedbackTrainer(job, FeedbackSettings(**settings), Lessons(rows, old, form), PhaseInputs())


def logprob(model, chat, text, among=None, start=0, prompt="?"):
    """With a plain model, from the token at `start` on."""
    [asked], tokens = chat.prompts([[{"role": "user", "content": prompt}]]), chat.response(text)
    logits, total = model(torch.tensor([[*asked, *tokens]])).logits[0, len(asked) - 1 :], 0
    for at in range(start, len(tokens)):
        options = [each for each in map(chat.response, among or ()) if each[:at] == tokens[:at]]
        allowed = sorted({each[at] for each in options}) or slice(None)
        total = total + logits[at, tokens[at]] - logits[at, allowed].logsumexp(0)
    return total


@pytest.mark.parametrize("budget", [None, 12])
@pytest.mark.parametrize("form", [LABELS, None])
def test_the_gradient_is_that_of_the_thumbs_likelihood_and_of_a_correction_from_its_first_change(
    tmp_path, form, budget
):
    rows = [
        rated("pay"),
        rated("ship", 0, prompt="!"),
        rated("park", 0.25),
        rated("pay", correction="park", prompt="#"),
    ]
    ours, gradients = trainer(tmp_path, rows, form, budget=budget), {}
    ours.learner.apply_gradient = lambda *_: gradients.update(ours.learner.parameters) or {}
    loss, model, among = ours.step(0)["loss"], load_model(TINY, torch.float32), form and form.choices

    def of(text, **options):
        return logprob(model, ours.policy.chat, text, among, **options)

    def of_others(text, **options):
        return torch.log(1 - (of(text, **options) - 1e-3).exp())

    thumbs = of("pay") + of_others("ship", prompt="!") + 0.25 * of("park") + 0.75 * of_others("park")
    (expected := -(thumbs + of("park", start=2, prompt="#")) / 4).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    for own, plain in zip(gradients.values(), model.parameters(), strict=True):
        torch.testing.assert_close(own.grad, plain.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("form", "limit"), [(LABELS, 8), (RECORDS, 5)])
def test_an_answer_has_the_probability_that_it_was_served_with(tmp_path, form, limit):
    chat = (ours := trainer(tmp_path, [], form)).policy.chat
    [prompt], grammar = chat.prompts([[{"role": "user", "content": "?"}]]), with_grammars(form, chat).grammars[0]
    [served] = open_engine(TINY, sums.EXACT, chat.stop_ids).generate([Request(prompt, limit, 0, grammar=grammar)], 0.0)
    row = Rated(Problem("", "?"), {"role": "assistant", "content": chat.text(served.tokens)}, 0, None, served.finished)
    sample = ours.samples.held(row, ours.samples.sample(row))
    assert ours.policy([sample], 1.0).logprobs_S.tolist() == pytest.approx(served.logprobs[: len(sample)], abs=1e-4)


def test_kto_starts_at_a_half(tmp_path):
    assert trainer(tmp_path, [rated("pay"), rated("ship", 0)], loss="kto").step(0)["loss"] == pytest.approx(0.5)


@pytest.mark.parametrize("loss", ["likelihood", "kto"])
def test_a_thumbs_down_alone_makes_its_answer_less_likely(tmp_path, loss):
    job = Job(model=TINY, output=tmp_path, compute=sums.EXACT)
    settings = FeedbackSettings(loss=loss, learning_rate=2e-3, batch_size=2)
    assert train_feedback(job, settings, Lessons([rated("ship", 0)] * 40, form=LABELS))["steps"] == 20
    models = load_model(TINY, torch.float32), AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    before, after = (logprob(each, trainer(tmp_path, []).policy.chat, "ship", LABELS.choices) for each in models)
    assert after < before - math.log(2)


@pytest.mark.parametrize(("earlier", "mixed_in"), [(500, 200), (30, 30)])
def test_every_loss_takes_the_same_steps_with_old_rows_mixed_in(tmp_path, earlier, mixed_in):
    new = [rated("pay", n % 2, prompt=f"new {n}") for n in range(100)]
    old = [rated("ship", prompt=f"old {n}") for n in range(earlier)]
    for loss, scores in (("likelihood", {0, 1}), ("imitation", {1})):
        rows = [row for row, _ in trainer(tmp_path, new, old=old, loss=loss).rows]
        assert (len(rows), {row.score for row in rows}) == (100 + mixed_in, scores)
        assert sum(row in rows for row in old) == mixed_in


def test_rows_that_cannot_teach_are_counted_with_their_reason(tmp_path):
    rows = [rated("pay", correction="refund"), rated(None, 0, prompt="!"), rated("pay", prompt="x" * 2000)]
    rows.append(rated(None, 0, "Ship.", prompt="#"))
    ours = trainer(tmp_path, rows)
    assert len(set(ours.left_out.values())) == 3
    [(_, sample)] = ours.rows
    assert ours.policy.chat.text([sample.tokens[at] for at in sample.trained]) == "ship"
    assert trainer(tmp_path, rows[:3]).train()["skipped"] and not (tmp_path / "model").exists()

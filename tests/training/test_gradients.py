"""What must not change the gradient of an RL step, and which tokens must not be in it."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import sums
import torch

from nudgeflow.errors import FatalError, InputError
from nudgeflow.explore.rollout import Rollout, Source
from nudgeflow.models.tiny import tiny_model
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling import Completion
from nudgeflow.training import PhaseInputs
from nudgeflow.training.credit import Example
from nudgeflow.training.learner import imitation
from nudgeflow.training.rl import RlTrainer
from nudgeflow.training.sft import demonstrations


@pytest.fixture
def make_trainer(problems, sft, tmp_path):
    with ExitStack() as resources:

        def make(method, grader=None, **settings):
            phase = sums.phase(method, 20, prompts_per_step=8, **settings)
            grader = grader or sums.LastLineGrader()
            # The base model is the reference and teacher, so that their terms are not zero.
            inputs = PhaseInputs(start=sft, demonstrations=problems)
            return RlTrainer(sums.job(tmp_path), phase, problems, grader, resources, inputs)

        yield make


def examples_of(trainer):
    _, groups = trainer.collect(0, np.random.default_rng(0))
    examples = [example for group in trainer.credit.assign(groups, 0)[0] for example in group]
    trainer.objective.begin(0)
    return examples


def gradient(trainer, terms, budget=10_000):
    trainer.learner.budget = budget
    loss = trainer.learner.accumulate(terms)["loss"]
    return loss, torch.cat([each.grad.flatten().cpu() for each in trainer.learner.parameters.values()])


def assert_same(first, second):
    assert first[0] == pytest.approx(second[0], abs=1e-5, rel=1e-4)
    assert (first[1] - second[1]).norm() < 1e-4 * first[1].norm()


@pytest.mark.parametrize(
    "method", ["grpo", "dapo", "gspo", "nfpo", "tic-grpo", "fipo", "mintrl", "refkl", "databc", "opd", "opsd"]
)
def test_the_gradient_does_not_depend_on_the_micro_batch_split(make_trainer, method):
    trainer = make_trainer(method)
    examples = examples_of(trainer)
    terms = trainer.objective.terms(examples, examples)
    assert_same(gradient(trainer, terms), gradient(trainer, terms, budget=40))


@pytest.mark.parametrize("method", ["grpo", "nfpo", "mintrl"])
def test_skipping_rollouts_without_gradient_changes_nothing(make_trainer, method):
    trainer = make_trainer(method)
    examples = examples_of(trainer)
    useful = [example for example in examples if trainer.objective.gives_gradient(example, first_update=True)]
    assert 0 < len(useful) < len(examples)
    terms = trainer.objective.terms
    assert_same(gradient(trainer, terms(examples, examples)), gradient(trainer, terms(examples, useful)))


def loss_on_last_tokens(trainer, tokens, count):
    """The gradient of their mean negative log-likelihood, from the model's own forward pass."""
    model = tiny_model()
    model.load_state_dict(dict(trainer.policy.weights()))
    logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    (-logprobs[range(len(tokens) - 1), tokens[1:]][-count:].mean()).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def test_prompts_and_replayed_prefixes_get_no_loss(make_trainer, problems):
    trainer = make_trainer("ppo")
    rollout = Rollout(problems[0], (5, 6, 7, 1), limit=28, policy_version=0)
    rollout.insert([20, 21, 22], Source.REPLAY)
    rollout.extend(Completion([30, 31], [float("nan")] * 2))
    example = replace(Example.of(rollout), advantages_T=torch.ones(2))
    _, ours = gradient(trainer, trainer.objective.terms([example], [example]))
    assert_same((0, ours), (0, loss_on_last_tokens(trainer, [5, 6, 7, 1, 20, 21, 22, 30, 31], 2)))


def test_sft_trains_on_the_answer_and_its_end_of_turn_only(make_trainer):
    trainer = make_trainer("grpo")
    chat = trainer.policy.chat
    [span] = demonstrations([Problem("a", "1+1", solution="#### 2")], chat)
    assert span.tokens[-1] == chat.end_of_turn
    _, ours = gradient(trainer, [imitation(trainer.policy, [span])])
    assert_same((0, ours), (0, loss_on_last_tokens(trainer, list(span.tokens), len("#### 2") + 1)))


def test_running_out_of_memory_halves_the_budget_and_gives_the_same_gradient(make_trainer):
    trainer = make_trainer("grpo")
    examples = examples_of(trainer)
    terms = trainer.objective.terms(examples, examples)
    expected, room = gradient(trainer, terms), {"tokens": 100}

    def allocate(module, inputs):
        if inputs[0].numel() > room["tokens"]:
            raise torch.OutOfMemoryError

    trainer.policy.network.model.get_input_embeddings().register_forward_pre_hook(allocate)
    assert_same(expected, gradient(trainer, terms, budget=400))
    assert trainer.learner.budget == 100
    room["tokens"] = 5
    with pytest.raises(InputError, match="activation_checkpointing"):
        gradient(trainer, terms)


def test_the_update_norm_is_the_distance_that_the_weights_moved(make_trainer):
    trainer = make_trainer("tic-grpo", updates_per_step=1)
    trainer.step(0)
    before = torch.nn.utils.parameters_to_vector(trainer.policy.parameters())
    reported = trainer.step(1)["update_norm"]
    moved = torch.nn.utils.parameters_to_vector(trainer.policy.parameters()) - before
    assert reported == pytest.approx(moved.norm().item(), rel=1e-3)


def test_a_sampler_with_stale_weights_stops_the_phase(make_trainer):
    trainer = make_trainer("grpo", learning_rate=1e-2)
    assert trainer.step(0)["sampler_gap"] < 1e-4
    trainer.explorer.engine.load_weights = lambda policy: None
    with pytest.raises(FatalError, match="stale"):
        trainer.step(1)


def test_rollouts_that_the_grader_failed_on_are_left_out_not_scored_zero(make_trainer):
    class Flaky:
        def grade(self, problems, responses):
            return [Grade("error", None) if row % 2 else Grade("correct", 1.0) for row in range(len(problems))]

    metrics = make_trainer("grpo", Flaky()).step(0)
    assert (metrics["reward"], metrics["ungraded_rollouts"], metrics["updates"]) == (1.0, 16, 0)


def test_the_reference_is_released_when_its_coefficient_reaches_zero(make_trainer):
    trainer = make_trainer("refkl")
    assert trainer.step(0)["reference_kl"] > 0
    metrics = trainer.step(6)
    assert metrics["guidance_coefficient"] == 0
    assert "reference_kl" not in metrics
    assert trainer.objective.reference is None


def test_dynamic_sampling_refills_the_batch_within_its_bound(make_trainer):
    sampled, kept = make_trainer("dapo").collect(0, np.random.default_rng(0))
    assert len(kept) == 8 < len(sampled)
    assert all(len({rollout.reward for rollout in group}) == 2 for group in kept)
    sampled, kept = make_trainer("dapo", max_new_tokens=3, sampling_rounds=3).collect(0, np.random.default_rng(0))
    assert (len(sampled), kept) == (24, [])

"""What must not change the gradient of an RL step, and which tokens must not be in it."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import sums
import torch
from seeds import seed

from nudgeflow.algorithms import Batch
from nudgeflow.algorithms.imitation import demonstrations
from nudgeflow.errors import FatalError, InputError
from nudgeflow.explore.episode import Episode, Turn
from nudgeflow.models.sample import Author
from nudgeflow.models.tiny import tiny_model
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling import Completion
from nudgeflow.training import PhaseInputs
from nudgeflow.training.rl import RlTrainer

NOT_SAMPLED = [float("nan")] * 2
WORKED = [Problem(str(number), f"{number}+1", solution=f"#### {number + 1}") for number in range(8)]


@pytest.fixture
def make_trainer(problems, sft, tmp_path):
    with ExitStack() as resources:

        def make(method, grader=None, demonstrations=problems, **settings):
            phase = sums.phase(method, 20, prompts_per_step=8, **settings)
            grader = grader or sums.LastLineGrader()
            # The base model is the reference and teacher, so that their terms are not zero.
            inputs = PhaseInputs(start=sft, demonstrations=demonstrations)
            return RlTrainer(sums.job(tmp_path), phase, problems, grader, resources, inputs)

        yield make


def collect(trainer):
    return trainer.rollouts.collect(0, np.random.default_rng(seed()))


def observe_gradient(learner, update, budget=10_000):
    """The loss and the gradient that `update` hands to the optimiser, which is kept from stepping."""
    seen = []

    def note(step, loss, measure):
        seen.append((loss, torch.cat([each.grad.flatten().cpu() for each in learner.parameters.values()])))
        return {}

    learner.budget, learner.apply_gradient = budget, note
    update()
    [only] = seen
    return only


def gradient(trainer, groups, budget=10_000):
    trainer.phase = trainer.phase.model_copy(update={"updates_per_step": 1})
    return observe_gradient(trainer.learner, lambda: trainer.train(groups, [], 0), budget)


def gradient_of_sample(trainer, sample):
    trainer.advantages = lambda batch: ([[sample]], {})
    return gradient(trainer, collect(trainer))[1]


def gradient_of_imitating(trainer, problems):
    learner, samples = trainer.learner, demonstrations(problems, trainer.policy.chat)
    return observe_gradient(learner, lambda: learner.update([learner.imitation(samples)], 0))


def assert_same(first, second):
    assert first[0] == pytest.approx(second[0], abs=1e-5, rel=1e-4)
    assert (first[1] - second[1]).norm() < 1e-4 * first[1].norm()


@pytest.mark.parametrize(
    "method",
    ["grpo", "dapo", "gspo", "nfpo", "tic-grpo", "fipo", "mintrl", "nudge", "refkl", "databc", "opd-sampled", "opsd"],
)
def test_the_gradient_does_not_depend_on_the_micro_batch_split(make_trainer, method):
    whole, split = (make_trainer(method, sums.AlternatingGrader()) for _ in range(2))
    groups = collect(whole)
    assert_same(gradient(whole, groups), gradient(split, groups, budget=40))


@pytest.mark.parametrize("method", ["grpo", "nfpo", "mintrl"])
def test_skipping_rollouts_without_gradient_changes_nothing(make_trainer, method):
    grader = sums.AlternatingGrader(but_first=True)
    skipping, thorough = (make_trainer(method, grader, skip_zero_advantage=each) for each in (True, False))
    groups = collect(skipping)
    assert_same(gradient(thorough, groups), gradient(skipping, groups))
    assert (
        0 < skipping.train(groups, [], 0)[0]["trained_rollouts"] < thorough.train(groups, [], 0)[0]["trained_rollouts"]
    )


@pytest.fixture
def groups(make_trainer):
    return collect(make_trainer("grpo", sums.AlternatingGrader(), truncated="grade"))


@pytest.fixture
def guidance_strength(make_trainer, groups):
    def measure(method, kind, reduction=None, **settings):
        """The length of the gradient that guidance adds, over that of the policy loss's."""
        gradients = []
        for coefficient in (0, 1):
            trainer = make_trainer(
                method, None, WORKED, guidance={"kind": kind, "coefficient": coefficient}, **settings
            )
            trainer.objective.reduction = reduction or trainer.objective.reduction
            gradients.append(gradient(trainer, groups)[1])
        alone, guided = gradients
        return ((guided - alone).norm() / alone.norm()).item()

    return measure


@pytest.mark.parametrize(
    ("method", "guidance", "loss"),
    [
        ("nfpo", "refkl", {}),
        ("tic-grpo", "databc", {}),
        ("dr-grpo", "kl-penalty", {}),
        ("grpo", "databc", "own_losses:divided_by_the_limit"),
        ("mintrl", "refkl", {}),
    ],
)
def test_the_strength_of_guidance_does_not_depend_on_the_length_limit(guidance_strength, method, guidance, loss):
    short, long = (guidance_strength(method, guidance, loss=loss, max_new_tokens=limit) for limit in (28, 4096))
    assert short > 0
    assert long == pytest.approx(short, rel=1e-3)


@pytest.mark.parametrize("guidance", ["refkl", "databc"])
def test_guidance_is_as_strong_under_max_length_as_under_the_token_mean(guidance_strength, guidance):
    by_token, by_limit = (
        guidance_strength("nfpo", guidance, loss={"reduction": each}, max_new_tokens=100)
        for each in ("token", "max-length")
    )
    assert by_limit == pytest.approx(by_token, rel=1e-3)


@pytest.mark.parametrize("guidance", ["refkl", "databc"])
def test_guidance_sums_over_a_responses_tokens_where_the_loss_does(guidance_strength, groups, guidance):
    mean_length = np.mean([episode.length for group in groups for episode in group])
    by_token = guidance_strength("mintrl", guidance, reduction="token")
    assert guidance_strength("mintrl", guidance) == pytest.approx(mean_length * by_token, rel=1e-3)


@pytest.mark.parametrize(
    ("method", "exact_sampler"), [("grpo", True), ("grpo", False), ("nfpo", False), ("ppo", False)]
)
def test_later_updates_compare_with_the_weights_that_sampled(make_trainer, method, exact_sampler):
    settings = {"updates_per_step": 3, "learning_rate": 1e-3, "skip_zero_advantage": False}
    trainer = make_trainer(method, sums.AlternatingGrader(), **settings)
    trainer.rollouts.sampler.engine.exact = exact_sampler
    groups = collect(trainer)
    at_sampling = torch.cat(trainer.learner.logprobs(trainer.policy, Batch(groups, 0).samples, 1.0))
    batches, loss = [], trainer.objective.policy_loss.function
    trainer.objective.policy_loss.function = lambda batch: batches.append(batch) or loss(batch)
    trainer.learner.budget = 10_000  # one batch an update
    metrics, _ = trainer.train(groups, [], 0)

    old = torch.cat([batch.old_logprobs_BT[batch.mask_BT] for batch in batches])
    torch.testing.assert_close(old.sort().values, at_sampling.sort().values, atol=1e-4, rtol=0)
    first, *later = (batch.ratio_BT[batch.mask_BT].detach() for batch in batches)
    assert (first - 1).abs().max() < 1e-3 < 0.05 < (later[-1] - 1).abs().max()
    by_update = [(ratio - 1 - ratio.log()).mean().item() for ratio in (first, *later)]
    assert metrics["approx_kl"] == pytest.approx(sum(by_update) / 3, rel=1e-3)


def test_the_logged_entropy_estimates_the_policys_even_in_a_step_without_updates(make_trainer):
    class AllWrong:
        def grade(self, problems, responses):
            return [Grade("wrong", 0.0)] * len(responses)

    trainer = make_trainer("grpo", AllWrong(), group_size=16, temperature=1.5)
    groups = collect(trainer)
    metrics, _ = trainer.train(groups, [], 0)
    with torch.no_grad():
        features, nodes = trainer.policy.network.features([each.samples[0] for group in groups for each in group])
        policy = torch.distributions.Categorical(logits=trainer.policy.network.head(features[nodes]) / 1.5)
    variances = (policy.probs * policy.logits**2).sum(1) - policy.entropy() ** 2
    standard_error = variances.sum().sqrt().item() / len(nodes)
    assert metrics["updates"] == 0
    assert metrics["entropy"] == pytest.approx(policy.entropy().mean().item(), abs=5 * standard_error)
    assert 5 * standard_error < metrics["entropy"] / 3


def loss_at(trainer, tokens, positions):
    """The gradient of their mean negative log-likelihood, from the model's own forward pass."""
    model = tiny_model()
    model.load_state_dict(dict(trainer.policy.weights()))
    logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    (-logprobs[range(len(tokens) - 1), tokens[1:]][[position - 1 for position in positions]].mean()).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def test_prompts_and_replayed_prefixes_get_no_loss(make_trainer, problems):
    trainer = make_trainer("ppo")
    turn = Turn((5, 6, 7, 1), limit=28).insert([20, 21, 22], Author.REPLAY).extend(Completion([30, 31], NOT_SAMPLED))
    sample = replace(Episode(problems[0], (turn,)).samples[0], advantages_T=torch.ones(2))
    ours = gradient_of_sample(trainer, sample)
    assert_same((0, ours), (0, loss_at(trainer, [5, 6, 7, 1, 20, 21, 22, 30, 31], [7, 8])))


def test_turns_that_continue_each_other_are_one_sample_and_observations_get_no_loss(make_trainer, problems):
    trainer = make_trainer("grpo")
    prompts = [(5, 6), (5, 6, 30, 31, 8, 9), (5, 7)]
    turns = [Turn(prompt, limit=28).extend(Completion([30, 31], NOT_SAMPLED)) for prompt in prompts]
    merged, apart = Episode(problems[0], tuple(turns)).samples
    assert (apart.tokens, apart.trained) == ((5, 7, 30, 31), [2, 3])
    merged = replace(merged, advantages_T=torch.ones(4))
    ours = gradient_of_sample(trainer, merged)
    assert_same((0, ours), (0, loss_at(trainer, [5, 6, 30, 31, 8, 9, 30, 31], [2, 3, 6, 7])))


def test_sft_trains_on_the_answer_and_its_end_of_turn_only(make_trainer):
    trainer = make_trainer("grpo")
    chat = trainer.policy.chat
    [sample] = demonstrations(rows := [Problem("a", "1+1", solution="#### 2")], chat)
    assert sample.tokens[-1] == chat.end_of_turn
    _, ours = gradient_of_imitating(trainer, rows)
    assert_same((0, ours), (0, loss_at(trainer, list(sample.tokens), range(len(sample.tokens))[-len("#### 2") - 1 :])))


def test_the_gradient_in_bfloat16_is_that_of_float32_but_for_rounding(make_trainer, problems):
    trainer = make_trainer("grpo")
    exact_loss, exact = gradient_of_imitating(trainer, problems[:32])
    trainer.policy.hardware = replace(trainer.policy.hardware, dtype=torch.bfloat16)
    loss, rounded = gradient_of_imitating(trainer, problems[:32])
    assert loss == pytest.approx(exact_loss, rel=0.01)
    assert 0 < (rounded - exact).norm() < 0.15 * exact.norm()


def test_running_out_of_memory_halves_the_budget_and_gives_the_same_gradient(make_trainer, groups):
    trainer = make_trainer("grpo")
    expected, room = gradient(trainer, groups), {"tokens": 100}

    def allocate(module, inputs):
        if inputs[0].numel() > room["tokens"]:
            raise torch.OutOfMemoryError

    trainer.policy.network.model.get_input_embeddings().register_forward_pre_hook(allocate)
    assert_same(expected, gradient(trainer, groups, budget=400))
    assert trainer.learner.budget == 100
    room["tokens"] = 5
    with pytest.raises(InputError, match="activation_checkpointing"):
        gradient(trainer, groups)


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
    trainer.rollouts.sampler.engine.load_weights = lambda policy: None
    with pytest.raises(FatalError, match="stale"):
        trainer.step(1)


def test_rollouts_lost_to_an_outage_are_left_out_not_scored_zero(make_trainer):
    class Flaky:
        def grade(self, problems, responses):
            return [Grade.excuse("error", "away") if row % 2 else Grade("correct", 1.0) for row in range(len(problems))]

    metrics = make_trainer("grpo", Flaky(), truncated="grade").step(0)
    assert (metrics["reward"], metrics["ungraded_rollouts"], metrics["updates"]) == (1.0, 16, 0)


def test_the_reference_is_released_when_its_coefficient_reaches_zero(make_trainer):
    trainer = make_trainer("refkl")
    assert trainer.step(0)["reference_kl"] > 0
    metrics = trainer.step(6)
    assert metrics["guidance_coefficient"] == 0
    assert "reference_kl" not in metrics
    assert trainer.objective.guidance.reference is None


def test_dynamic_sampling_refills_the_batch_within_its_bound(make_trainer):
    trainer = make_trainer("dapo", sums.AlternatingGrader(but_first=True))
    kept = trainer.rollouts.to_train_on(sampled := collect(trainer))
    assert len(kept) == 8 < len(sampled)
    assert all(len({rollout.reward for rollout in group}) == 2 for group in kept)
    trainer = make_trainer("dapo", max_new_tokens=3, sampling_rounds=3)
    assert (len(sampled := collect(trainer)), trainer.rollouts.to_train_on(sampled)) == (24, [])

"""An algorithm and an environment from outside the package, and episodes that finish in any order."""

import asyncio
import itertools
import random
from statistics import fmean

import pytest
import sums
import torch
from seeds import seed
from training.echo_env import Echo

from nudgeflow.algorithms import Algorithm
from nudgeflow.config.training import SftSettings
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.metric import Metric
from nudgeflow.sampling.engines import BatchSampler
from nudgeflow.training import PhaseInputs, train_rl, train_sft

GREETINGS = [Problem(text, "Hi", solution=text) for text in map("".join, itertools.product("xy", repeat=4))]


def weights(output):
    return (output / "model/model.safetensors").read_bytes()


class Given(Algorithm):
    def __init__(self, advantage):
        self.advantage = advantage

    def advantages(self, batch):
        if self.advantage == "by token":
            return [torch.ones(episode.length) for episode in batch.episodes]
        return [self.advantage for _ in batch.episodes]


@pytest.mark.parametrize(
    ("method", "advantage", "fits"),
    [("grpo", "by token", True), ("gspo", "by token", False), ("grpo", [1.0] * 99, False), ("grpo", 1e99, False)],
)
def test_advantages_that_the_loss_cannot_use_are_refused(tmp_path, problems, sft, method, advantage, fits, monkeypatch):
    monkeypatch.setattr("nudgeflow.algorithms.credit.load_plugin", lambda path: Given)
    phase = sums.phase(method, 1, advantage={"path": "mine:Given", "options": {"advantage": advantage}})
    if fits:
        assert sums.run_phase(sums.job(tmp_path), phase, problems, sft)["updates"]
    else:
        with pytest.raises(InputError, match="mine:Given must give each episode one finite advantage"):
            sums.run_phase(sums.job(tmp_path), phase, problems, sft)


@pytest.fixture(scope="module")
def guesser(tmp_path_factory):
    """A model that says x or y at random."""
    output = tmp_path_factory.mktemp("guesser")
    train_sft(sums.job(output), SftSettings(learning_rate=3e-3, epochs=30, batch_size=16), GREETINGS)
    return output


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_policy_learns_in_an_environment_of_two_turns(tmp_path, guesser, method):
    settings = {"max_new_tokens": 1, "truncated": "grade", "prompts_per_step": 16, "learning_rate": 1e-3}
    phase, log = sums.phase(method, 70, updates_per_step=1, validate_every=70, **settings), []
    inputs = PhaseInputs(
        start=guesser, env=Echo, metric=Metric(truncated="grade"), validation=[Problem(str(n), "Hi") for n in range(16)]
    )
    result = train_rl(sums.job(tmp_path, log), phase, GREETINGS, None, inputs)
    steps = [step for step in log if "reward" in step]
    assert {step["response_length"] for step in steps} == {2}  # the observation between the actions is not trained
    # A policy that ignores the second observation earns a half at most.
    assert steps[0]["reward"] < 0.7 < 0.85 < fmean(step["reward"] for step in steps[-5:])
    assert result["validation"]["score"] == 1


@pytest.mark.parametrize(
    ("method", "grader", "reason"), [("grpo", sums.LastLineGrader(), "one source"), ("opsd", None, "show_solution")]
)
def test_what_would_not_take_effect_in_an_environment_is_refused(tmp_path, method, grader, reason):
    with pytest.raises(InputError, match=reason):
        train_rl(sums.job(tmp_path), sums.phase(method), GREETINGS, grader, PhaseInputs(env=Echo))


@pytest.mark.parametrize(
    ("method", "explore"),
    [("grpo", {}), ("mintrl", {"chunk_tokens": 6}), ("rrl", {"probability": 1, "ramp_steps": 0}), ("mentor", {})],
)
def test_the_weights_do_not_depend_on_the_order_in_which_episodes_finish(
    tmp_path, problems, sft, method, explore, monkeypatch
):
    sample, orders = BatchSampler.sample, []

    def train(number):
        shuffler, order = random.Random(seed(number)), []

        async def dawdling(self, request, temperature):
            await asyncio.sleep(shuffler.random() / 200)
            completion = await sample(self, request, temperature)
            await asyncio.sleep(shuffler.random() / 200)
            order.append(request.seed)
            return completion

        monkeypatch.setattr(BatchSampler, "sample", dawdling)
        phase = sums.phase(method, 3, explore=explore)
        assert sums.run_phase(sums.job(tmp_path / str(number)), phase, problems[:6], sft)["updates"]
        orders.append(order)
        return weights(tmp_path / str(number))

    assert train(1) == train(2) != weights(sft)
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1])

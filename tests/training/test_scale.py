"""What lets large models and long responses through: sharded loading, bounded caches, overlap, and recovery."""

import asyncio
import os
import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import sums
import torch
from families import FAMILIES
from safetensors.torch import load_file
from seeds import seed

from nudgeflow.algorithms import Batch
from nudgeflow.config.model import ModelSettings
from nudgeflow.envs import graded_answers
from nudgeflow.errors import InputError
from nudgeflow.explore.collector import Collector, PlannedEpisode
from nudgeflow.explore.episode import rewards_differ
from nudgeflow.models import sharding
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.sample import Sample
from nudgeflow.models.world import World
from nudgeflow.sampling import Completion, Request, open_engine
from nudgeflow.training import PhaseInputs, critic
from nudgeflow.training.checkpoints import Checkpoints
from nudgeflow.training.learner import Learner
from nudgeflow.training.policy import Policy
from nudgeflow.training.ranks import on_ranks
from nudgeflow.training.rl import RlTrainer

STOPS = frozenset(range(12))
REQUESTS = [Request((20, 21, 22, *range(30 + n, 36 + 2 * n)), 40, seed(9 * n + k)) for n in range(14) for k in range(4)]


def sampled(engine):
    completions = engine.generate(REQUESTS, 1.0)
    return [each.tokens for each in completions], [logprob for each in completions for logprob in each.logprobs]


@pytest.fixture(scope="module")
def unbounded():
    return sampled(open_engine(sums.TINY, sums.EXACT, STOPS))


@pytest.mark.parametrize("slots", [128, 1024])
def test_the_cache_keeps_to_its_budget_and_lanes_are_handed_on(unbounded, slots, monkeypatch):
    engine = open_engine(sums.TINY, sums.EXACT, STOPS)
    cache, held, waves = engine.decoder.cache, [], []
    engine.slot_budget = cache.slot_budget = slots
    advance, start = engine._advance, engine._start
    monkeypatch.setattr(engine, "_advance", lambda *a: (advance(*a), held.append(cache.lanes * cache.capacity))[0])
    monkeypatch.setattr(engine, "_start", lambda wave: (waves.append(wave), start(wave))[1])
    tokens, logprobs = sampled(engine)
    assert tokens == unbounded[0] and logprobs == pytest.approx(unbounded[1], abs=1e-4)
    assert max(held) <= slots
    assert slots == 128 or sum(map(len, waves)) < len(REQUESTS) / 2  # most were admitted into a running wave
    engine.release_memory()
    assert not cache.layers


def test_a_small_cache_keeps_its_addresses_from_step_to_step(unbounded):
    engine = open_engine(sums.TINY, sums.EXACT, STOPS)
    cache, engine.kept_bytes = engine.decoder.cache, 10**9
    sampled(engine)
    moves, storage = cache.moves, cache.layers[0][0]
    engine.release_memory()
    with torch.inference_mode():
        storage.normal_()  # what other weights would have left
    assert sampled(engine) == unbounded
    assert cache.moves == moves and cache.layers[0][0] is storage
    engine.release_memory()
    engine.generate(REQUESTS[:4], 1.0)
    assert cache.lanes == 1


def _one_rank_hangs(job):
    sharding.TIMEOUT = timedelta(seconds=3)
    hardware = pick_hardware(job.compute)
    policy = Policy(job.model, job, hardware, world := World.join(hardware.device))
    time.sleep(0 if world.is_main else 600)
    policy([Sample.of([3, 4], [5])], 1.0)


@pytest.mark.slow
def test_an_exchange_that_a_rank_never_joins_fails_and_can_be_retried(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, Path(__file__).parents[:2])))
    with pytest.raises(RuntimeError, match="before training was complete"):
        on_ranks(_one_rank_hangs, sums.job(tmp_path, processes=2))
    assert "Timed out waiting 3000ms" in capfd.readouterr().err


def test_sampling_recovers_from_running_out_of_memory(unbounded):
    engine, room = open_engine(sums.TINY, sums.EXACT, STOPS), {"tokens": 60}

    def allocate(module, inputs):
        if inputs[0].numel() > room["tokens"]:
            raise torch.OutOfMemoryError

    engine.network.model.get_input_embeddings().register_forward_pre_hook(allocate)
    assert sampled(engine)[0] == unbounded[0]
    room["tokens"] = 2
    with pytest.raises(InputError, match="max_new_tokens"):
        sampled(engine)


def test_scoring_recovers_from_running_out_of_memory(tmp_path):
    job, samples = sums.job(tmp_path), [Sample.of(each.prompt, [50, 51]) for each in REQUESTS]
    learner = Learner(Policy(job.model, job, pick_hardware(job.compute), World()), sums.phase("grpo"), job.compute, 1)
    expected = learner.logprobs(learner.policy, samples, 1.0)

    def allocate(module, inputs):
        if inputs[0].numel() > 50:
            raise torch.OutOfMemoryError

    learner.policy.network.model.get_input_embeddings().register_forward_pre_hook(allocate)
    torch.testing.assert_close(learner.logprobs(learner.policy, samples, 1.0), expected)
    assert learner.budget == 48


def test_ranks_get_equal_tokens_and_not_equal_counts():
    assert World(size=2).balance([90, 10, 30, 30, 20]) == [[0], [1, 2, 3, 4]]
    assert World(size=3).balance([5]) == [[], [0], []]


def test_the_critic_learns_the_same_in_chunks(monkeypatch, tmp_path, problems):
    values = []
    for chunk in (1000, 13):
        monkeypatch.setattr(critic, "CHUNK_TOKENS", chunk)
        with ExitStack() as resources:
            phase = sums.phase("ppo", max_new_tokens=6, truncated="grade")
            trainer = RlTrainer(sums.job(tmp_path), phase, problems, sums.AlternatingGrader(), resources)
            batch, _ = trainer.critic.learn(Batch(trainer.rollouts.collect(0, np.random.default_rng(seed())), 0))
            values.append(torch.cat([each.values_T for each in trainer.critic.estimate(batch.episodes).values()]))
    torch.testing.assert_close(*values)
    assert values[0].abs().min() > 0


def test_a_background_checkpoint_holds_the_state_of_its_own_step(tmp_path):
    checkpoints, weight, state = Checkpoints(tmp_path, "run", World()), torch.ones(3), {"steps": 1}
    checkpoints._writer.submit((free := threading.Event()).wait)
    checkpoints.save_in_background(1, {"weight": weight}, state)
    assert not list(tmp_path.iterdir())
    weight, state["steps"] = weight.zero_(), 2
    free.set()
    checkpoints.wait()
    assert (checkpoints.restore({"weight": weight}), weight.tolist()) == ({"steps": 1}, [1, 1, 1])


class Scripted:
    """Answers `a` or `1` by the seed. The request of seed 0 ends only once the grader has seen `until` answers."""

    version = 0

    def __init__(self, chat, until):
        self.chat, self.until, self.graded = chat, until, 0

    async def sample(self, request, temperature):
        async with asyncio.timeout(20):
            while request.seed == 0 and self.graded < self.until:
                await asyncio.sleep(0.001)
        tokens = list(self.chat.response("a" if request.seed % 4 == 1 else "1"))
        return Completion(tokens, [0.0] * len(tokens), finished=True)

    def grade(self, problems, responses):
        self.graded += len(responses)
        return sums.LetterGrader().grade(problems, responses)


def test_grading_and_a_refill_overtake_the_slowest_response_and_change_no_result(problems):
    def collect(until):
        both = Scripted(chat := Chat(sums.TINY), until)
        collector = Collector(both, graded_answers(both), chat, 8, 1.0, "zero", streaming=bool(until))

        def plan(first):
            return [
                [PlannedEpisode(problems[n], seed=2 * n + member) for member in range(2)] for n in (first, first + 1)
            ]

        groups = collector.collect_until(plan, 5, 2, rewards_differ)
        return [[(episode.problem.id, episode.reward) for episode in group] for group in groups]

    assert collect(until=7) == collect(until=0)
    assert len(collect(until=0)) == 4


def test_stale_rollouts_are_anchored_at_the_present_weights_and_weighted(tmp_path, sft, problems):
    """Importance weights average 1 however stale the sampler is, so each token's is read from its gradient."""
    settings = {"updates_per_step": 1, "learning_rate": 1e-3, "max_sampler_gap": 9, "truncated": "grade"}
    phase, passes = sums.phase("nfpo", 3, max_staleness=1, loss={"reduction": "token"}, **settings), []

    def note(policy, arguments, scores):
        scores.logprobs_S.retain_grad()
        passes.append((arguments[0], scores.logprobs_S))

    with ExitStack() as resources:
        trainer = RlTrainer(
            sums.job(tmp_path), phase, problems, sums.AlternatingGrader(), resources, PhaseInputs(start=sft)
        )
        trainer.learner.budget = 10_000  # one pass a step
        trainer.policy.register_forward_hook(note)
        fresh, stale, _ = (trainer.step(step) for step in range(3))
    assert fresh["sampler_gap"] < 1e-4 < stale["sampler_gap"]
    assert stale["approx_kl"] == 0
    _, (samples, present_S), _ = passes
    weights_S = (present_S.detach().cpu() - torch.cat([each.sampled_T for each in samples])).exp().clamp(max=2)
    assert weights_S.min() < 0.9 and weights_S.max() > 1.1
    unweighted_S = -torch.cat([each.advantages_T for each in samples]) / len(weights_S)
    torch.testing.assert_close(present_S.grad.cpu() / unweighted_S, weights_S, atol=1e-5, rtol=1e-4)
    assert stale["mismatch_weight"] == pytest.approx(weights_S.mean().item(), rel=1e-4)
    assert [group[0]["policy_version"] for group in trainer.rollouts.shown.values()] == [0, 0, 1]
    with pytest.raises(ValueError, match="correction"):
        sums.phase("grpo", max_staleness=1, mismatch="none")


@pytest.mark.slow
def test_models_that_are_loaded_in_shards_train_as_whole_ones_do(tmp_path, problems, monkeypatch):
    """Three ranks, so that some shards are short or empty. The files are bfloat16, tied, fused or with a tower."""
    monkeypatch.setenv("PYTHONPATH", str(Path(sums.__file__).parent), prepend=os.pathsep)
    names = ["Qwen3", "Qwen3 MoE", "Gemma 3", "Qwen3.5"]
    folders = [FAMILIES[name].save(tmp_path / name, torch.bfloat16) for name in names]
    models = [ModelSettings(name=str(folder), lora=lora) for folder in folders for lora in (None, {"rank": 2})]
    train = partial(sums.train_each, models=models, problems=problems[:8])
    logs = [], []
    train(sums.job(tmp_path / "one", logs[0], device="cpu"))
    on_ranks(train, sums.job(tmp_path / "three", logs[1], device="cpu", processes=3))
    assert [each["grad_norm"] for each in logs[1]] == pytest.approx([each["grad_norm"] for each in logs[0]], rel=1e-3)
    for index in range(len(models)):
        one, three = (load_file(tmp_path / f"{each}/{index}/model/model.safetensors") for each in ("one", "three"))
        torch.testing.assert_close(three, one, atol=1e-4, rtol=0)

"""New weights reach a server that the stage owns in memory, or as an adapter."""

from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import sums
import torch
from families import FAMILIES
from plain_models import naive_logprobs

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.sample import Sample
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.sampling import Request, open_engine
from nudgeflow.sampling.vllm import buckets, transfer
from nudgeflow.sampling.vllm.client import VllmError
from nudgeflow.training import Job
from nudgeflow.training.policy import Policy
from nudgeflow.training.ranks import on_ranks

pytestmark = pytest.mark.slow

REQUEST = Request(tuple(2 + index * 7 % 250 for index in range(300)), 6, seed=1)  # fills blocks of the prefix cache


def start(model, compute):
    policy = Policy(model, Job(model=model, output=Path(), compute=compute), pick_hardware(compute), World())
    return policy, closing(open_engine(model, compute, frozenset({0}), adapter_rank=policy.adapter_rank))


@torch.no_grad()
def check_sync(policy, engine):
    for parameter in policy.trainable().values():
        parameter += 0.05 * torch.randn_like(parameter)
    engine.load_weights(policy)
    [done] = engine.generate([REQUEST], 1.0)
    with policy.network.plain() as model:
        expected = naive_logprobs(model, Sample.of(REQUEST.prompt, done.tokens), 1.0)
    assert done.logprobs == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.fixture(autouse=True)
def no_model_is_written(monkeypatch):
    monkeypatch.delattr(Policy, "save")
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 50_000)


@pytest.mark.service
def test_weights_arrive_in_memory_and_a_damaged_or_partial_update_is_refused(owned, monkeypatch):
    policy, opened = start(sums.TINY, owned)
    with opened as engine:
        check_sync(policy, engine)
        engine.shares_gpu = True  # on a CPU, vLLM frees no memory but does go through the motions
        engine.release_memory(until_new_weights=True)
        with pytest.raises(RuntimeError, match="discarded"):
            engine.generate([REQUEST], 1.0)
        check_sync(policy, engine)
        engine.client.control("/start_weight_update")  # as an attempt that was killed would leave it
        engine._senders[0].send(list(policy.stored_weights()))
        check_sync(policy, engine)

        everything = list(policy.stored_weights())
        monkeypatch.setattr(policy, "stored_weights", lambda: everything[:-1])
        with pytest.raises(VllmError, match="not received"):
            engine.load_weights(policy)
        monkeypatch.setattr(buckets, "checksum", lambda bucket: 0)
        with pytest.raises(VllmError, match="checksum"):
            engine._senders[0].send(everything)


def test_lora_goes_as_an_adapter(owned, monkeypatch):
    monkeypatch.delattr(Policy, "stored_weights")
    policy, opened = start(ModelSettings(name="builtin:tiny", lora={"rank": 4}), owned)
    with opened as engine:
        for _ in range(3):
            check_sync(policy, engine)
        assert len(list(engine.servers[0].scratch.glob("adapter-*"))) == 1


def test_a_model_with_a_vision_tower_starts_and_takes_new_weights(owned, tmp_path):
    kind = FAMILIES["Gemma 3"]
    kind = kind._replace(config=kind.config | {"text_config": kind.config["text_config"] | {"head_dim": 32}})
    policy, opened = start(ModelSettings(name=str(kind.save(tmp_path))), owned)
    with opened as engine:
        check_sync(policy, engine)


def test_two_ranks_share_one_tensor_parallel_server(owned, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sums.__file__).parent), prepend=":")
    engine, log = owned.engine.model_copy(update={"tensor_parallel": 2}), []
    problems = [Problem(f"p{n}", f"{n}+2") for n in range(8)]
    phase = sums.phase("grpo", 3, learning_rate=0.01, truncated="grade")
    train = partial(sums.run_phase, phase=phase, problems=problems, sft=None, grader=sums.LetterGrader())
    on_ranks(train, sums.job(tmp_path, log, engine=engine, device=owned.device, processes=2))
    assert len(log) == 3 and all(0 < step["sampler_gap"] < 1e-3 and step["updates"] for step in log)

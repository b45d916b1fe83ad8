"""Checkpoints, on one process and on two ranks."""

import os
import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import sums
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.explore.episode import Episode, Turn
from nudgeflow.explore.rollouts import RolloutQueue
from nudgeflow.models.world import World
from nudgeflow.training.ranks import on_ranks

PHASES = {
    "replay": sums.phase("rrl", 4, explore={"probability": 0.8, "ramp_steps": 0, "revisit": True}),
    "intervention": sums.phase("mintrl", 4, explore={"control_share": True}, guidance={"kind": "databc", "off_at": 1}),
    "rescue": sums.phase("rescue", 4, skip_unvaried=0.9, prompts_per_step=12),
    "stale": sums.phase("mintrl", 4, explore={"control_share": True}, max_staleness=1),
    "stale-replay": sums.phase(
        "rrl", 4, explore={"probability": 0.8, "ramp_steps": 0}, max_staleness=1, sampling_rounds=2
    ),
}


def weights_bytes(output):
    return (output / "model" / "model.safetensors").read_bytes()


def terminated_at(job, last_step):
    def report(step, steps, metrics):
        if step == last_step:
            os.kill(os.getpid(), signal.SIGTERM)

    return replace(job, report=report)


@pytest.mark.parametrize("name", PHASES)
def test_sigterm_checkpoints_and_the_resumed_run_is_bit_identical(name, tmp_path, sft, problems):
    problems = problems[:16] if name == "rescue" else problems  # so that they come round again
    totals = sums.run_phase(sums.job(tmp_path / "whole", device="cpu"), PHASES[name], problems, sft)
    log = []
    job = sums.job(tmp_path / "broken", log, checkpoints=tmp_path / "checkpoints", device="cpu")
    with pytest.raises(SystemExit, match="143"):
        sums.run_phase(terminated_at(job, 2), PHASES[name], problems, sft)
    assert not (job.output / "model").exists()
    assert sums.run_phase(job, PHASES[name], problems, sft) == totals
    assert len(log) == 2
    assert weights_bytes(job.output) == weights_bytes(tmp_path / "whole")


@pytest.mark.parametrize(("rank", "groups"), [(0, 1), (1, 0)])
def test_only_rank_0_resumes_with_the_batch_that_was_sampled_ahead(rank, groups, problems):
    saved, resumed = RolloutQueue(problems, World(0, 2)), RolloutQueue(problems, World(rank, 2))
    saved.put([[Episode(problems[0], (Turn((1, 2), limit=4),))]])
    resumed.state().update(saved.state())
    assert len(resumed.take()) == groups


def test_a_damaged_checkpoint_falls_back_and_a_foreign_one_is_refused(tmp_path, sft, problems):
    log, phase = [], sums.phase("grpo", 3)
    job = sums.job(tmp_path, log, checkpoints=tmp_path / "checkpoints", checkpoint_seconds=0, device="cpu")
    sums.run_phase(job, phase, problems, sft)
    expected = weights_bytes(tmp_path)
    os.truncate(next(job.checkpoints.glob("step-000000003/*.safetensors")), 1000)
    sums.run_phase(job, phase, problems, sft)
    assert (len(log), weights_bytes(tmp_path)) == (4, expected)
    other_loss = phase.model_copy(update={"loss": sums.phase("fipo").loss})
    for other in [(other_loss, problems, sft), (phase, problems[1:], sft), (phase, problems, tmp_path)]:
        with pytest.raises(InputError, match="other data or settings"):
            sums.run_phase(job, *other)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_one_sharded_rank_matches_the_plain_run_on_this_device(lora, tmp_path, sft, problems):
    model, phase, logs = ModelSettings(name="builtin:tiny", lora=lora), sums.phase("refkl"), ([], [])
    sums.run_phase(sums.job(tmp_path / "plain", logs[0], model), phase, problems, sft)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        options = {"checkpoints": tmp_path / "checkpoints", "checkpoint_seconds": 0, "activation_checkpointing": True}
        job = sums.job(tmp_path / "sharded", logs[1], model, **options)
        sums.run_phase(job, phase, problems, sft)
        expected = weights_bytes(job.output)
        sums.run_phase(job, phase, problems, sft)  # all from the last checkpoint
    finally:
        torch.distributed.destroy_process_group()
    assert [each["grad_norm"] for each in logs[1]] == pytest.approx([each["grad_norm"] for each in logs[0]], rel=1e-2)
    assert weights_bytes(job.output) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "phase",
    [
        PHASES["replay"],
        PHASES["stale-replay"],
        PHASES["rescue"],
        # One group an update and tiny micro-batches: the ranks' shares are uneven, and often empty.
        sums.phase("mintrl", 4, group_size=3, updates_per_step=4, guidance={"kind": "refkl", "coefficient": 0.03}),
    ],
    ids=lambda phase: phase.method,
)
def test_two_ranks_match_one_and_resume_from_a_sharded_checkpoint(phase, tmp_path, sft, problems, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sums.__file__).parent), prepend=os.pathsep)
    train = partial(sums.run_phase, phase=phase, problems=problems, sft=sft)
    one_log, two_log = [], []
    totals = train(sums.job(tmp_path / "one", one_log, device="cpu"))
    options = {"device": "cpu", "processes": 2, "token_budget": 40, "checkpoint_seconds": 0}
    job = sums.job(tmp_path / "two", two_log, checkpoints=tmp_path / "checkpoints", **options)
    assert on_ranks(train, job) == totals
    for name in ("loss", "grad_norm", "tokens"):
        assert [each[name] for each in two_log] == pytest.approx([each[name] for each in one_log], rel=1e-2, abs=1e-5)

    start, one = (load_file(output / "model" / "model.safetensors") for output in (sft, tmp_path / "one"))
    two = AutoModelForCausalLM.from_pretrained(job.output / "model").state_dict()
    moved, apart = (torch.cat([(one[name] - other[name]).flatten() for name in one]).norm() for other in (start, two))
    assert apart < 0.01 * moved

    expected = weights_bytes(job.output)
    shards = sorted((job.checkpoints / "step-000000004").glob("*.safetensors"))
    assert len(shards) == 2
    shards[1].unlink()
    on_ranks(train, job)
    assert (len(two_log), weights_bytes(job.output)) == (5, expected)

    shutil.rmtree(job.checkpoints / "step-000000004")
    train(replace(job, compute=job.compute.model_copy(update={"processes": 1})))
    alone = load_file(job.output / "model" / "model.safetensors")
    assert len(two_log) == 6
    assert torch.cat([(one[name] - alone[name]).flatten() for name in one]).norm() < 0.01 * moved

"""SIGTERM in the middle of a step that would outlast the grace."""

import os
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import sums
from torch.optim.optimizer import register_optimizer_step_post_hook

from nudgeflow.training.ranks import on_ranks

PHASE = sums.phase(
    "rrl", 4, explore={"probability": 0.8, "ramp_steps": 0}, updates_per_step=2, skip_zero_advantage=False
)


def saved_steps(job):
    return [int(path.name[5:]) for path in job.checkpoints.glob("step-*")]


def weights(job):
    return (job.output / "model" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_step_is_abandoned_and_the_resumed_run_is_bit_identical(processes, tmp_path, sft, problems, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sums.__file__).parent), prepend=os.pathsep)
    train = partial(sums.run_phase, phase=PHASE, problems=problems, sft=sft)
    whole = sums.job(tmp_path / "whole", device="cpu", processes=processes)
    job = replace(whole, output=tmp_path / "broken", checkpoints=tmp_path / "checkpoints")
    totals = on_ranks(train, whole)
    with pytest.raises(SystemExit if processes == 1 else RuntimeError):
        on_ranks(partial(sums.stuck_after, 2, tmp_path / "stuck", phase=PHASE, problems=problems, sft=sft), job)
    assert saved_steps(job) == [2]
    assert on_ranks(train, job) == totals
    assert weights(job) == weights(whole)


def test_a_step_that_has_begun_to_update_is_finished_first(tmp_path, sft, problems):
    whole, log = sums.job(tmp_path / "whole", device="cpu"), []
    sums.run_phase(whole, PHASE, problems, sft)
    job = sums.job(tmp_path / "broken", log, checkpoints=tmp_path / "checkpoints", device="cpu")

    def terminate(*_):
        if len(log) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    with register_optimizer_step_post_hook(terminate), pytest.raises(SystemExit, match="143"):
        sums.run_phase(job, PHASE, problems, sft)
    assert saved_steps(job) == [2]
    sums.run_phase(job, PHASE, problems, sft)
    assert weights(job) == weights(whole)

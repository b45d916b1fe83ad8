"""What is on disk after a full disk, a kill or a power cut."""

import errno
import json
import os
import signal
from dataclasses import replace

import pytest
import torch

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.models.world import World
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import Reply
from nudgeflow.pipeline.runner import execute_stage
from nudgeflow.problem import Problem
from nudgeflow.training import Job
from nudgeflow.training.checkpoints import Checkpoints
from nudgeflow.training.reward_model import fit_reward_model


@pytest.fixture
def flushed(monkeypatch):
    """The inodes that have been flushed to the disk."""
    inodes, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (inodes.add(os.fstat(descriptor).st_ino), fsync(descriptor)))
    return inodes


def unflushed(folder, inodes):
    return [path for path in (folder.parent, folder, *folder.rglob("*")) if path.stat().st_ino not in inodes]


def test_a_committed_output_is_wholly_on_the_disk(shell, flushed):
    pipeline = Pipeline.load()
    assert execute_stage(pipeline, pipeline.stage("ingest"), {}).files
    assert unflushed(pipeline.folder("ingest"), flushed) == []


def test_a_checkpoint_is_wholly_on_the_disk(tmp_path, flushed):
    Checkpoints(tmp_path, "same", World()).save(1, {"weight": torch.ones(2)}, {})
    assert unflushed(tmp_path / "step-000000001", flushed) == []


@pytest.mark.parametrize("file", ["index.json", "state.json", "*.safetensors"])
def test_any_damaged_file_falls_back_to_the_checkpoint_before(tmp_path, file):
    checkpoints, weight = Checkpoints(tmp_path, "same", World()), torch.zeros(2)
    for step in (1, 2):
        checkpoints.save(step, {"weight": torch.full((2,), float(step))}, {"step": step})
    os.truncate(next(tmp_path.glob(f"step-000000002/{file}")), 5)
    assert (checkpoints.restore({"weight": weight}), weight.tolist()) == ({"step": 1}, [1, 1])


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(tmp_path):
    index = tmp_path / "step-000000001" / "index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer nudgeflow"):
        Checkpoints(tmp_path, "same", World()).restore({})
    assert index.exists()


def test_a_full_disk_is_retried_whatever_it_was_turned_into():
    try:
        try:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            raise InputError("DVC refused") from error
    except InputError as error:
        reply = Reply.failure(error)
    assert (reply.error, reply.message[:14]) == ("", "a disk is full")
    assert Reply.failure(InputError("Row 3 says: no space left on device")).error == "InputError"
    assert Reply.failure(FatalError("The loss is nan")).error == "FatalError"


def test_a_stage_whose_run_was_stopped_as_it_started_leaves_nothing(shell):
    done = shell("nudgeflow", "stage", "ingest", "--request", "gone/request.json", status=2)
    assert "ingest did not start" in done.stderr and "Traceback" not in done.stderr
    assert not (shell.root / "gone").exists()


def test_the_reward_model_resumes_to_the_same_weights(tmp_path):
    settings = RewardSettings(reward_model={"name": "builtin:tiny", "train": {"batch_size": 2}})
    pairs = [Problem(str(n), f"Help {n}?", "dialogue", solution="Yes.", rejected="No!") for n in range(8)]
    reported = []

    def report(step, total, metrics):
        reported.append(step)
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    job = Job(model=ModelSettings(name="builtin:tiny"), output=tmp_path / "whole")
    fit_reward_model(job, settings, pairs, [])
    job = replace(job, output=tmp_path / "broken", checkpoints=tmp_path / "checkpoints", report=report)
    with pytest.raises(SystemExit, match="143"):
        fit_reward_model(job, settings, pairs, [])
    assert not (tmp_path / "broken").exists()
    fit_reward_model(job, settings, pairs, [])
    assert reported == [1, 2, 3, 4]
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")}) == 1

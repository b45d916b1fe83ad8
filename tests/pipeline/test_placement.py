"""What a stage asks its container or pod for, and what it says when its surroundings are wrong."""

import os
import shutil
import subprocess

import pytest
import torch

from nudgeflow.config.loading import parse_settings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors.base import GPUS_VARIABLE, gpus_to_request, named_variables, require_gpus
from nudgeflow.executors.pool.job_templates import job_variables


def settings(compute=None, rewards=None, **executor):
    sections = {"compute": compute or {}, "rewards": rewards or {}, "executor": {"kind": "pool", **executor}}
    return parse_settings({"data": {"train": "mine"}, **sections})


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        ({}, [0, 1, 1]),
        ({"processes": 4}, [0, 4, 1]),
        ({"processes": 4, "engine": {"tensor_parallel": 2}}, [0, 4, 2]),
        ({"processes": 4, "device": "cpu"}, [0, 0, 0]),
    ],
)
def test_a_pool_requests_the_gpus_that_a_stage_uses(compute, expected):
    assert [gpus_to_request(settings(compute), stage) for stage in ("gate", "sft", "evaluate")] == expected


def test_too_few_gpus_are_refused_before_any_training():
    assert gpus_to_request(settings({"processes": 2}, stages={"evaluate": {"gpus": 1}}), "evaluate") == 1
    with pytest.raises(InputError, match="gives sft 1 of the 2 GPUs"):
        settings({"processes": 2}, gpu={"gpus": 1})
    with pytest.raises(InputError, match="gives evaluate 1 of the 2 GPUs"):
        settings({"processes": 2, "engine": {"tensor_parallel": 2}}, stages={"evaluate": {"gpus": 1}})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_stage_that_was_to_have_a_gpu_does_not_fall_back_on_the_cpu(monkeypatch):
    require_gpus(settings(), "sft")
    monkeypatch.setenv(GPUS_VARIABLE, "1")
    require_gpus(settings({"device": "cpu"}), "sft")
    with pytest.raises(FatalError, match=r"cannot use one.*compute\.device=cpu"):
        require_gpus(settings(), "sft")


def test_several_hosts_on_a_pool_need_a_shared_claim():
    with pytest.raises(InputError, match="scratch_claim"):
        job_variables(settings({"hosts": 2}), "sft")


def test_a_rubrics_key_is_handed_on():
    rubric = {"url": "http://127.0.0.1/v1", "model": "judge", "api_key_variable": "RUBRIC_KEY"}
    assert named_variables(settings(rewards={"graders": {"mine": [{"grader": "rubric", "rubric": rubric}]}})) == [
        "RUBRIC_KEY"
    ]


def test_databricks_is_refused_by_name(shell, monkeypatch):
    monkeypatch.setitem(shell.environment, "MLFLOW_TRACKING_URI", "databricks://profile")
    assert "names Databricks" in shell("nudgeflow", "lineage", status=2).stderr


@pytest.mark.slow
def test_a_read_only_workspace_ends_in_a_message_and_recovers(shell):
    if os.geteuid() or not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    read_only = ["unshare", "--mount", "sh", "-ec", 'mount --bind -o ro "$PWD" "$PWD"; cd "$PWD"; exec "$@"', "sh"]
    for _ in ("before it has any state", "and after"):
        for command in (["run"], ["stage", "sft"], ["gc"]):
            said = shell(*read_only, "nudgeflow", *command, status=1).stderr
            assert "right to write" in said and "Traceback" not in said, said
        shell.run_until("prepare")

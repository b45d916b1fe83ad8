"""`compute.engine.transfer: nccl`: a few RL steps on one GPU, against a vLLM server on a second."""

from contextlib import closing

import pytest
import torch

from benchmarks.workloads import QuickGrader
from nudgeflow.config.model import ComputeSettings, EngineSettings, ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.problem import Problem
from nudgeflow.sampling.vllm.server import HOST, VllmServer
from nudgeflow.training import Job, train_rl

pytestmark = pytest.mark.slow
# CI has no GPU and fails a slow test that skips, so without two GPUs this one is not collected.
__test__ = torch.cuda.device_count() >= 2


def test_weights_reach_a_server_on_another_gpu(tmp_path, monkeypatch):
    model, gaps = ModelSettings(name="builtin:small"), []
    served = EngineSettings(arguments=["--weight-transfer-config.backend=nccl", "--enforce-eager"])
    with closing(VllmServer(model, served, pick_hardware(ComputeSettings(device="cuda")), replica=1)) as server:
        server.wait_until_ready()
        monkeypatch.setenv("VLLM_API_KEY", server.api_key)
        compute = ComputeSettings(address=HOST, engine=EngineSettings(url=server.client.url, transfer="nccl"))
        job = Job(
            model=model, compute=compute, output=tmp_path, report=lambda *step: gaps.append(step[2]["sampler_gap"])
        )
        # At this rate, weights that did not arrive would pass max_sampler_gap and stop the run.
        phase = Phase(method="grpo", steps=4, learning_rate=1e-2, max_new_tokens=16, truncated="grade")
        train_rl(job, phase, [Problem(str(n), f"{n}+1") for n in range(40)], QuickGrader(every_group=True))
    assert len(gaps) == phase.steps and max(gaps) < phase.max_sampler_gap

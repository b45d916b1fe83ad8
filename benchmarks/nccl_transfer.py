"""Checks `compute.engine.transfer: nccl`: a few RL steps on one GPU, against a vLLM server on a second."""

import json
import os
import tempfile
from contextlib import closing
from pathlib import Path

from workloads import QuickGrader

from nudgeflow.config.model import ComputeSettings, EngineSettings, ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.problem import Problem
from nudgeflow.sampling.vllm.server import HOST, VllmServer
from nudgeflow.training import Job, train_rl


def main() -> None:
    model, gaps = ModelSettings(name="builtin:small"), []
    served = EngineSettings(arguments=["--weight-transfer-config.backend=nccl", "--enforce-eager"])
    with (
        closing(VllmServer(model, served, pick_hardware(ComputeSettings(device="cuda")), replica=1)) as server,
        tempfile.TemporaryDirectory() as output,
    ):
        os.environ["VLLM_API_KEY"] = server.api_key
        compute = ComputeSettings(address=HOST, engine=EngineSettings(url=server.client.url, transfer="nccl"))
        job = Job(
            model=model, compute=compute, output=Path(output), report=lambda *step: gaps.append(step[2]["sampler_gap"])
        )
        # At this rate, weights that did not arrive would pass max_sampler_gap and stop the run.
        phase = Phase(method="grpo", steps=4, learning_rate=1e-2, max_new_tokens=16, truncated="grade")
        train_rl(job, phase, [Problem(str(n), f"{n}+1") for n in range(40)], QuickGrader(every_group=True))
    print(json.dumps({"sampler_gaps": gaps}))


if __name__ == "__main__":
    main()

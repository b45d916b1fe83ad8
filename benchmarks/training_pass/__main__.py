"""Times and profiles the training pass alone, with and without torch.compile and at several token budgets.

python -m benchmarks.training_pass [--model NAME] [--tokens N] [--data FOLDER]

The default model has Qwen3-1.7B's shape, which needs a GPU. Each pass takes 2 prompts with 8 responses.
"""

import argparse
import json
import random
from pathlib import Path

import torch

from benchmarks import workloads
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.sample import Sample
from nudgeflow.models.world import World
from nudgeflow.training import Job
from nudgeflow.training.learner import Learner
from nudgeflow.training.policy import Policy


def measure(model: ModelSettings, compute: ComputeSettings, tokens: int) -> dict[str, float]:
    hardware, rng = pick_hardware(compute), random.Random(0)
    policy = Policy(model, Job(model=model, compute=compute, output=Path()), hardware, World())
    learner, ids = Learner(policy, SftSettings(), compute, 9), range(policy.network.config.vocab_size)
    prompts = [rng.choices(ids, k=64) for _ in range(2)]
    terms = [learner.imitation([Sample.of(prompt, rng.choices(ids, k=tokens)) for prompt in prompts for _ in range(8)])]
    learner.update(terms, 0)
    if on_cuda := hardware.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    started = workloads.now()
    learner.update(terms, 1)
    seconds = workloads.now() - started
    with torch.profiler.profile() as profile:
        learner.update(terms, 2)
    print(profile.key_averages().table("self_device_time_total" if on_cuda else "self_cpu_time_total", row_limit=12))
    share = 6 * policy.network.model.num_parameters() * 16 * tokens / seconds / workloads.matrix_rate()
    return {
        "seconds": round(seconds, 3),
        "share_of_bound": round(share, 3),
        "peak_gb": on_cuda and torch.cuda.max_memory_allocated() / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--data", type=Path, default=workloads.DATA)
    arguments = parser.parse_args()
    model, results = ModelSettings(name=arguments.model or str(workloads.random_qwen3(arguments.data))), []
    for compiled in (False, True):
        for budget in (2560, 8704):
            figures = measure(model, ComputeSettings(compile=compiled, token_budget=budget), arguments.tokens)
            results.append({"compile": compiled, "token_budget": budget, **figures})
    print(json.dumps(results))


if __name__ == "__main__":
    main()

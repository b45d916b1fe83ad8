"""A GRPO step of 8 prompts with 8 samples each, by us and by TRL. No group is skipped."""

import resource
import sys
import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.speed.sides import Figures, compare, in_micro_batches, trl_step_seconds
from benchmarks.workloads import matrix_rate, now
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.explore.stream import Stream
from nudgeflow.models.prefix_tree import build_tree
from nudgeflow.problem import Problem
from nudgeflow.sampling.engines import uses_vllm
from nudgeflow.training import Job
from nudgeflow.training.rl import RlTrainer

PROMPTS, SAMPLES, LEARNING_RATE = 8, 8, 1e-6
WARM_UP_STEPS, TIMED_STEPS = 1, 2
SEED = zlib.crc32(b"0 grpo")  # that of our phase, so that TRL meets the same prompts
batches_of = partial(in_micro_batches, PROMPTS * SAMPLES)
COLOCATED = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 4608}
TRL_ON_CPU = {f"TRL, micro-batches of {size}": batches_of(size) for size in (8, 4)}
TRL_WITH_VLLM = {
    "TRL with vLLM": COLOCATED | {"vllm_gpu_memory_utilization": 0.25} | batches_of(2),
    "TRL with vLLM, asleep": COLOCATED | {"vllm_enable_sleep_mode": True} | batches_of(4),
    "TRL with vLLM, checkpointing": COLOCATED | {"gradient_checkpointing": True} | batches_of(8),
}
CACHE = {"transformers_continuous_batching_config": {"max_memory_percent": 0.3 if torch.cuda.is_available() else 0.01}}
TRL_WITHOUT_VLLM = {
    "TRL": batches_of(4),
    "TRL, checkpointing": {"gradient_checkpointing": True} | batches_of(16),
    "TRL, continuous batching": {"use_transformers_continuous_batching": True} | CACHE | batches_of(4),
}


@dataclass(frozen=True)
class Workload:
    model: Path
    problems: list[Problem]
    tokens: int
    every_group: bool
    stop_ids: tuple[int, ...] = ()  # besides the model's own


def peak_gigabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


class CountingTrainer(RlTrainer):
    def train(self, groups: Any, *arguments: Any) -> Any:
        self.groups = groups
        return super().train(groups, *arguments)

    def training_operations(self) -> float:
        """The matrix products that the last step could not avoid: each distinct prefix once, the head on answers."""
        model = self.policy.network.model
        head = model.get_output_embeddings().weight.numel()
        trunk = model.num_parameters(exclude_embeddings=True)
        total = 0
        for group in self.groups:
            nodes = len(build_tree([episode.samples[0].tokens[:-1] for episode in group]).tokens_N)
            total += 6 * (trunk * nodes + head * (nodes - len(group[0].turns[0].prompt) + 1))
        return total


def _ours(work: Workload) -> Figures:
    sizes = {"prompts_per_step": PROMPTS, "group_size": SAMPLES, "max_new_tokens": work.tokens, "updates_per_step": 1}
    settings = {"method": "grpo", "steps": 1000, "learning_rate": LEARNING_RATE, "loss": {"reduction": "token"}}
    # TRL grades truncated responses too. Were they all to earn 0 here, there would be nothing to train on.
    phase = Phase.model_validate(sizes | settings | {"skip_zero_advantage": False, "truncated": "grade"})
    job, steps = Job(model=ModelSettings(name=str(work.model)), output=Path()), []
    with ExitStack() as resources:
        trainer = CountingTrainer(job, phase, work.problems, workloads.QuickGrader(work.every_group), resources)
        trainer.rollouts.sampler.engine.stop_ids |= set(work.stop_ids)
        for step in range(WARM_UP_STEPS + TIMED_STEPS):
            started = now()
            metrics = trainer.step(step) | {"seconds": now() - started}
            training_rate = trainer.training_operations() / (metrics["seconds"] - metrics["rollout_seconds"])
            steps.append(metrics | {"training_rate": training_rate})
    names = ("seconds", "rollout_seconds", "sync_seconds", "response_length", "training_rate")
    figures = {name: median(step[name] for step in steps[WARM_UP_STEPS:]) for name in names} | {
        "peak_gb": peak_gigabytes()
    }
    return {"training_share_of_matrix_rate": figures.pop("training_rate") / matrix_rate(), **figures}


def _trl(work: Workload, options: dict[str, Any]) -> Figures:
    steps, lengths = WARM_UP_STEPS + TIMED_STEPS, []

    def reward(completions: list[Any], completion_ids: list[Any], answer: list[str], **_: Any) -> list[float]:
        lengths.append(fmean(map(len, completion_ids)))
        pairs = zip(answer, completions, strict=True)
        return [workloads.reward_of(gold, reply[0]["content"], work.every_group) for gold, reply in pairs]

    rows = [{"prompt": row.messages, "answer": row.answer} for row in Stream(work.problems, SEED).take(PROMPTS * steps)]
    options = options | {"num_generations": SAMPLES, "max_completion_length": work.tokens, "max_steps": steps}
    options |= {"learning_rate": LEARNING_RATE, "shuffle_dataset": False}
    if work.stop_ids:
        options["generation_kwargs"] = {
            "stop_token_ids" if "use_vllm" in options else "eos_token_id": list(work.stop_ids)
        }
    seconds = trl_step_seconds("GRPO", str(work.model), rows, options, reward_funcs=reward)
    timed = {"seconds": seconds, "response_length": lengths}
    return {name: median(each[WARM_UP_STEPS:]) for name, each in timed.items()} | {"peak_gb": peak_gigabytes()}


def _step(work: Workload, settings: dict[str, dict[str, Any]]) -> Figures:
    return compare(partial(_ours, work), {name: partial(_trl, work, options) for name, options in settings.items()})


def rl_short(data: Path) -> Figures:
    return _step(
        Workload(workloads.smollm_after_sft(data), workloads.problems_of(data, "mawps"), 64, False), TRL_ON_CPU
    )


def rl_long(data: Path) -> Figures:
    return _step(Workload(workloads.smollm(), workloads.problems_of(data, "gsm8k"), 128, True), TRL_ON_CPU)


def rl_gpu(data: Path, mixed: bool = False) -> Figures:
    """Responses of 1,024 tokens or, if `mixed`, of any length to 4,096. Without a GPU it is a small rehearsal."""
    model, problems = workloads.random_qwen3(data), workloads.problems_of(data, "gsm8k")
    # Random weights never stop by themselves, so for mixed lengths one token in a thousand stops them.
    stop_ids = tuple(range(500, workloads.QWEN3_SHAPE["vocab_size"], 1000)) if mixed else ()
    tokens = (4096 if mixed else 1024) // (1 if torch.cuda.is_available() else 128)
    settings = TRL_WITH_VLLM if uses_vllm(ComputeSettings()) else TRL_WITHOUT_VLLM
    return _step(Workload(model, problems, tokens, True, stop_ids), settings)

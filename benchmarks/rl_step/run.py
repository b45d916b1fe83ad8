"""One GRPO step of ours against one of TRL's GRPOTrainer: 8 prompts with 8 samples each.

python -m benchmarks.rl_step [--only NAME] [--repeats N] [--json]      (needs `pip install trl`)

On a CPU the model is SmolLM2-135M, the workloads are `short` and `long`, and the trainers take turns at each step.
On CUDA it has Qwen3-1.7B's shape and random weights, both sides sample with vLLM, and one runs after the other. There
`fixed` has responses of 1,024 tokens and `mixed` of any length to 4,096, and TRL's best of several settings counts.
Both keep float32 weights, and compute in bfloat16 where the hardware has it.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.workloads import now, spread
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.explore.stream import Stream
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.prefix_tree import build_tree
from nudgeflow.problem import Problem
from nudgeflow.system.commands import quieten_dependencies
from nudgeflow.training import Job
from nudgeflow.training.rl import RlTrainer

PROMPTS, SAMPLES, LEARNING_RATE = 8, 8, 1e-6
ON_CUDA = torch.cuda.is_available()
COMPUTE = ComputeSettings.model_validate({"engine": {"kind": "vllm" if ON_CUDA else "builtin"}})
COLOCATED = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 4608}
TRL_ON_CUDA = [
    COLOCATED | {"vllm_gpu_memory_utilization": 0.25, "per_device_train_batch_size": 2},
    COLOCATED | {"vllm_gpu_memory_utilization": 0.3, "vllm_enable_sleep_mode": True, "per_device_train_batch_size": 4},
    COLOCATED | {"vllm_gpu_memory_utilization": 0.3, "gradient_checkpointing": True, "per_device_train_batch_size": 8},
]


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

    def operations(self, sampling: bool = True) -> float:
        """The matrix products that the last step could not avoid: each distinct prefix once, the head on answers."""
        model = self.policy.network.model
        head = model.get_output_embeddings().weight.numel()
        trunk = model.num_parameters(exclude_embeddings=True)
        total = 0
        for group in self.groups:
            nodes = len(build_tree([episode.samples[0].tokens[:-1] for episode in group]).tokens_N)
            trained = len({episode.reward for episode in group}) > 1 or not self.phase.skip_zero_advantage
            total += (6 * trained + 2 * sampling) * (trunk * nodes + head * (nodes - len(group[0].turns[0].prompt) + 1))
        return total


def run_ours(turns: Connection, work: Workload, skip: bool, compute: dict[str, Any]) -> None:
    sizes = {"prompts_per_step": PROMPTS, "group_size": SAMPLES, "max_new_tokens": work.tokens, "updates_per_step": 1}
    settings = {"method": "grpo", "steps": 1000, "learning_rate": LEARNING_RATE, "loss": {"reduction": "token"}}
    # TRL grades truncated responses too. Were they all to earn 0 here, there would be nothing to train on.
    phase = Phase.model_validate(sizes | settings | {"skip_zero_advantage": skip, "truncated": "grade"})
    with ExitStack() as resources:
        job = Job(
            model=ModelSettings(name=str(work.model)),
            compute=ComputeSettings(**COMPUTE.model_dump() | compute),
            output=Path(),
        )
        trainer = CountingTrainer(job, phase, work.problems, workloads.QuickGrader(work.every_group), resources)
        trainer.rollouts.sampler.engine.stop_ids |= set(work.stop_ids)
        turns.send(trainer.seed)
        for step in range(turns.recv()):
            turns.recv()
            started = now()
            metrics = trainer.step(step)
            result = {"seconds": now() - started, "sampling_seconds": metrics["rollout_seconds"]}
            result |= {"response_length": metrics["response_length"], "trained_rollouts": metrics["trained_rollouts"]}
            training = result["seconds"] - metrics["rollout_seconds"]
            result |= {"sync_share": metrics["sync_seconds"] / result["seconds"]}
            result |= {"training_gflops": trainer.operations(sampling=False) / training / 1e9}
            turns.send(result | {"operations": trainer.operations(), "peak_gb": peak_gigabytes()})


def run_trl(turns: Connection, work: Workload, seed: int, options: dict[str, Any]) -> None:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    turns.send(seed)
    steps, marks = turns.recv(), {}
    problems = Stream(work.problems, seed).take(PROMPTS * steps)  # the prompts that ours meets, in its order

    def reward(completions: list[Any], completion_ids: list[Any], answer: list[str], **_: Any) -> list[float]:
        marks.update(sampled=now(), length=sum(map(len, completion_ids)) / len(completion_ids))
        pairs = zip(answer, completions, strict=True)
        return [workloads.reward_of(gold, reply[0]["content"], work.every_group) for gold, reply in pairs]

    class TakeTurns(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.recv()
            marks["started"] = now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times = {"seconds": now() - marks["started"], "sampling_seconds": marks["sampled"] - marks["started"]}
            turns.send(times | {"response_length": marks["length"], "peak_gb": peak_gigabytes()})

    hardware = pick_hardware(COMPUTE)
    options = {"gradient_checkpointing": False} | options
    options |= {"generation_kwargs": {"stop_token_ids": list(work.stop_ids)}} if work.stop_ids else {}
    batch = options.pop("per_device_train_batch_size", 8)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": torch.float32},
            bf16=hardware.dtype == torch.bfloat16,
            use_cpu=hardware.device.type == "cpu",
            num_generations=SAMPLES,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=PROMPTS * SAMPLES // batch,
            max_completion_length=work.tokens,
            learning_rate=LEARNING_RATE,
            max_steps=steps,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        rows = Dataset.from_list([{"prompt": problem.messages, "answer": problem.answer} for problem in problems])
        trainer = GRPOTrainer(str(work.model), reward, config, rows, callbacks=[TakeTurns()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def matrix_rate() -> float:
    """Operations a second of a large matrix product, at its best."""
    hardware = pick_hardware(COMPUTE)
    size = 8192 if hardware.device.type == "cuda" else 2048
    matrix, times = torch.randn(size, size, device=hardware.device, dtype=hardware.dtype), []
    for _ in range(8):
        started = now()
        torch.mm(matrix, matrix)
        times.append(now() - started)
    return 2 * size**3 / min(times)


def take_turns(work: Workload, trainers: dict[str, Any], steps: int) -> dict[str, list[dict[str, float]]]:
    """Each trainer has a process of its own, and they take one step each in turn."""
    context, ends, processes = multiprocessing.get_context("spawn"), {}, []
    try:
        for name, target in trainers.items():
            ends[name], theirs = context.Pipe()
            processes.append(context.Process(target=target, args=(theirs, work)))
            processes[-1].start()
            theirs.close()
            ends[name].recv()
            ends[name].send(steps)
        taken: dict[str, list[dict[str, float]]] = {name: [] for name in ends}
        for _ in range(steps):
            for name, end in reversed(ends.items()):
                end.send("go")
                taken[name].append(end.recv())
                print(name, taken[name][-1], file=sys.stderr, flush=True)
        return taken
    finally:
        for process in processes:
            process.terminate()
            process.join()


def compare(work: Workload, repeats: int, trl_options: list[dict[str, Any]], compute: dict[str, Any]) -> dict[str, Any]:
    warmups, seed = 1 + ON_CUDA, zlib.crc32(b"0 grpo")  # the seed of our phase, so that TRL meets the same prompts
    trainers = {"ours": partial(run_ours, skip=True, compute=compute)}
    if not work.every_group:
        trainers["ours_without_skipping"] = partial(run_ours, skip=False, compute=compute)
    trainers |= {f"trl_{n}": partial(run_trl, seed=seed, options=each) for n, each in enumerate(trl_options)}
    steps: dict[str, list[dict[str, float]]] = {}
    for together in [{name: each} for name, each in trainers.items()] if ON_CUDA else [trainers]:
        try:
            steps |= take_turns(work, together, warmups + repeats)
        except EOFError:
            if "ours" in together:
                raise
            print(f"{next(iter(together))} failed with its settings, and is left out.", file=sys.stderr)
    rate = matrix_rate()
    result = {name: summarise(every[warmups:], rate) for name, every in steps.items()}
    if not (tried := [name for name in result if name.startswith("trl")]):
        sys.exit("TRL ran with none of its settings. Pass others with --trl.")
    best = min(tried, key=lambda name: result[name]["seconds"]["median"])
    result["trl"] = result.pop(best) | {"options": trl_options[int(best.removeprefix("trl_"))]}
    speedups = {
        name.replace("ours", "speedup"): round(result["trl"]["seconds"]["median"] / each["seconds"]["median"], 2)
        for name, each in result.items()
        if name.startswith("ours")
    }
    return speedups | result | {"matrix_gflops": round(rate / 1e9)}


def summarise(timed: list[dict[str, float]], rate: float) -> dict[str, Any]:
    result = {key: spread([step[key] for step in timed]) for key in timed[0] if key not in ("operations", "peak_gb")}
    result["peak_gb"] = round(timed[-1]["peak_gb"], 2)  # of the trainer's process, and so without our vLLM's cache
    if "operations" in timed[0]:
        result["share_of_bound"] = round(median(each["operations"] / rate / each["seconds"] for each in timed), 2)
        result["training_share_of_bound"] = round(1e9 * result["training_gflops"]["median"] / rate, 2)
    return result


def workload(name: str, data: Path, long_tokens: int) -> Workload:
    problems = workloads.problems_of(data, "mawps" if name == "short" else "gsm8k")
    if name == "short":
        return Workload(workloads.smollm_after_sft(data), problems, 64, every_group=False)
    if name == "long":
        return Workload(workloads.smollm(), problems, long_tokens, every_group=True)
    # Random weights never stop by themselves. In `mixed` one token in a thousand stops them.
    stop_ids = tuple(range(500, workloads.QWEN3_SHAPE["vocab_size"], 1000)) if name == "mixed" else ()
    return Workload(workloads.random_qwen3(data), problems, 4096 if stop_ids else 1024, True, stop_ids)


def main() -> None:
    names = ["fixed", "mixed"] if ON_CUDA else ["short", "long"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=workloads.DATA)
    parser.add_argument("--only", choices=names)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long-tokens", type=int, default=128)
    parser.add_argument("--trl", type=json.loads, metavar="JSON", help="arguments for GRPOConfig, in place of ours")
    parser.add_argument("--compute", type=json.loads, default={}, metavar="JSON", help="our `compute` settings")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    quieten_dependencies()
    trl_options = [arguments.trl] if arguments.trl is not None else TRL_ON_CUDA if ON_CUDA else [{}]
    results = {
        name: compare(
            workload(name, arguments.data, arguments.long_tokens), arguments.repeats, trl_options, arguments.compute
        )
        for name in ([arguments.only] if arguments.only else names)
    }
    print(json.dumps(results, indent=None if arguments.json else 2))

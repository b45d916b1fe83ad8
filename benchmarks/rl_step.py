"""One GRPO step of ours against one of TRL's GRPOTrainer: 8 prompts with 8 samples each.

python benchmarks/rl_step.py [--only short|long] [--repeats N] [--json]      (needs `pip install trl`)

Each trainer lives in a process of its own, and they take turns. On a CPU the model is SmolLM2-135M; on CUDA it has
Qwen3-1.7B's shape and random weights. Both keep float32 weights, and compute in bfloat16 where the hardware has it.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch
import workloads
from workloads import now, spread

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.explore.stream import Stream
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.packing import build_tree
from nudgeflow.problem import Problem
from nudgeflow.system.environment import quieten_dependencies
from nudgeflow.training import Job
from nudgeflow.training.rl import RlTrainer

PROMPTS, SAMPLES, LEARNING_RATE = 8, 8, 1e-6
COMPUTE = ComputeSettings.model_validate({"engine": {"kind": "builtin"}})


@dataclass(frozen=True)
class Workload:
    model: Path
    problems: list[Problem]
    tokens: int
    every_group: bool


def peak_gigabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


class CountingTrainer(RlTrainer):
    def collect(self, *arguments: Any) -> Any:
        self.groups, kept = super().collect(*arguments)
        return self.groups, kept

    def operations(self) -> float:
        """The matrix products that the last step could not avoid: each distinct prefix once, the head on answers."""
        model = self.policy.network.model
        head = model.get_output_embeddings().weight.numel()
        trunk = model.num_parameters(exclude_embeddings=True)
        total = 0
        for group in self.groups:
            nodes = len(build_tree([episode.samples[0].tokens[:-1] for episode in group]).tokens_N)
            trained = len({episode.reward for episode in group}) > 1 or not self.phase.skip_zero_advantage
            total += (8 if trained else 2) * (trunk * nodes + head * (nodes - len(group[0].turns[0].prompt) + 1))
        return total


def run_ours(turns: Connection, work: Workload, skip: bool) -> None:
    sizes = {"prompts_per_step": PROMPTS, "group_size": SAMPLES, "max_new_tokens": work.tokens, "updates_per_step": 1}
    settings = {"method": "grpo", "steps": 1000, "learning_rate": LEARNING_RATE, "loss": {"reduction": "token"}}
    # TRL grades truncated responses too. Were they all to earn 0 here, there would be nothing to train on.
    phase = Phase.model_validate(sizes | settings | {"skip_zero_advantage": skip, "truncated": "grade"})
    with ExitStack() as resources:
        job = Job(model=ModelSettings(name=str(work.model)), compute=COMPUTE, output=Path())
        trainer = CountingTrainer(job, phase, work.problems, workloads.QuickGrader(work.every_group), resources)
        turns.send(trainer.seed)
        for step in range(turns.recv()):
            turns.recv()
            started = now()
            metrics = trainer.step(step)
            result = {"seconds": now() - started, "sampling_seconds": metrics["rollout_seconds"]}
            result |= {"response_length": metrics["response_length"], "trained_rollouts": metrics["trained_rollouts"]}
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
    batch = options.pop("per_device_train_batch_size", 32 if hardware.device.type == "cuda" else 8)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": torch.float32},
            bf16=hardware.dtype == torch.bfloat16,
            use_cpu=hardware.device.type == "cpu",
            gradient_checkpointing=False,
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


def compare(work: Workload, repeats: int, warmups: int, trl_options: dict[str, Any]) -> dict[str, Any]:
    context, ends, processes = multiprocessing.get_context("spawn"), {}, []

    def launch(name: str, target: Any, *arguments: Any) -> int:
        ends[name], theirs = context.Pipe()
        processes.append(context.Process(target=target, args=(theirs, work, *arguments), daemon=True))
        processes[-1].start()
        theirs.close()
        seed = ends[name].recv()
        ends[name].send(warmups + repeats)
        return seed

    seed = launch("ours", run_ours, True)
    if not work.every_group:
        launch("ours_without_skipping", run_ours, False)
    launch("trl", run_trl, seed, trl_options)
    steps: dict[str, list[dict[str, float]]] = {name: [] for name in ends}
    for _ in range(warmups + repeats):
        for name, end in reversed(ends.items()):
            end.send("go")
            steps[name].append(end.recv())
            print(name, steps[name][-1], file=sys.stderr, flush=True)
    for process in processes:
        process.join()
    rate, result = matrix_rate(), {}
    for name, every in steps.items():
        timed = every[warmups:]
        result[name] = {
            key: spread([step[key] for step in timed]) for key in timed[0] if key not in ("operations", "peak_gb")
        }
        result[name]["peak_gb"] = round(timed[-1]["peak_gb"], 2)
        if "operations" in timed[0]:
            result[name]["share_of_bound"] = round(
                median(each["operations"] / rate / each["seconds"] for each in timed), 2
            )
    speedups = {
        name.replace("ours", "speedup"): round(
            result["trl"]["seconds"]["median"] / result[name]["seconds"]["median"], 2
        )
        for name in result
        if name != "trl"
    }
    return speedups | result | {"matrix_gflops": round(rate / 1e9)}


def main() -> None:
    on_cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=workloads.DATA)
    parser.add_argument("--only", choices=["short", "long"])
    parser.add_argument("--repeats", type=int, default=7 if on_cuda else 3)
    parser.add_argument("--long-tokens", type=int, default=128)
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="more arguments for GRPOConfig")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    quieten_dependencies()
    data, results = arguments.data, {}
    for name in [arguments.only] if arguments.only else ["short", "long"]:
        problems = workloads.problems_of(data, "mawps" if name == "short" else "gsm8k")
        if on_cuda:  # random weights never stop, and never answer right
            work = Workload(
                workloads.random_qwen3(data), problems, 20 if name == "short" else arguments.long_tokens, True
            )
        elif name == "short":
            work = Workload(workloads.smollm_after_sft(data), problems, 64, every_group=False)
        else:
            work = Workload(workloads.smollm(), problems, arguments.long_tokens, every_group=True)
        results[name] = compare(work, arguments.repeats, 3 if on_cuda else 1, arguments.trl)
    print(json.dumps(results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()

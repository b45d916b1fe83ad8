"""Trains the demo recipe's SFT in bfloat16 and in float32 on the same batches, and scores the two models.

python -m benchmarks.precision [--seeds N] [--epochs N] [--folder FOLDER] [--output FILE] [--json]

An interrupted run continues from the runs that FOLDER holds. After a change to the code, name a new folder.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import chdir, closing, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from unittest.mock import patch

import torch
from scipy.stats import t as student
from torch import Tensor

from nudgeflow.algorithms.imitation import demonstrations
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.data.generator import write_sample_data
from nudgeflow.envs import graded_answers
from nudgeflow.explore.collector import Collector, PlannedEpisode
from nudgeflow.explore.stream import Stream
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.scorer import Scorer
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.runner import execute_stage
from nudgeflow.problem import Problem, read_problems
from nudgeflow.rewards.base import Grader
from nudgeflow.rewards.graders import open_grader
from nudgeflow.sampling import open_engine
from nudgeflow.sampling.engines import BatchSampler
from nudgeflow.system.files import read_json, read_json_lines, write_json
from nudgeflow.training import Job, train_sft
from nudgeflow.training.sft import SftTrainer

PRECISIONS = ("bfloat16", "float32")
FRESH_ROWS, LOSS_ROWS, FRESH_SEED = 200, 48, 1000
SEEDS_DECODED_TWICE = 2  # decoding in float32 is slow


@dataclass(frozen=True)
class Demo:
    settings: Settings
    train: list[Problem]
    validation: list[Problem]
    fresh: list[Problem]


def prepare_demo(workspace: Path) -> Demo:
    if not (workspace / "params.yaml").exists():
        command = [sys.executable, "-m", "nudgeflow", "init", str(workspace), "--recipe", "demo"]
        subprocess.run(command, check=True, stdout=sys.stderr)
    with chdir(workspace):
        pipeline = Pipeline.load(["compute.threads=1"])
        pipeline.provide_datasets()
        for stage in [*pipeline.before(last := pipeline.stage("prepare")), last]:
            execute_stage(pipeline, stage, {})
    names = ("sft", "train", "validation")
    rows = {name: list(read_problems(pipeline.folder("prepare") / f"{name}.jsonl")) for name in names}
    seen = {problem.text for problems in rows.values() for problem in problems}
    write_sample_data(path := workspace.parent / "fresh.jsonl", "reworded", 2 * FRESH_ROWS, FRESH_SEED)
    unseen = [row for row in read_json_lines(path) if row["question"] not in seen][:FRESH_ROWS]
    fresh = [worked(row["question"], int(row["answer"].split()[-1])) for row in unseen]
    return Demo(pipeline.settings, rows["sft"], rows["validation"], fresh)


def worked(question: str, answer: int) -> Problem:
    """With a solution if only one choice of signs gives the answer: the generator leaves most solutions out."""
    start, first, second = map(int, re.findall(r"\d+", question))
    solutions = [
        f"{start} {'+' if a > 0 else '-'} {first} = {start + a}\n"
        f"{start + a} {'+' if b > 0 else '-'} {second} = {answer}\n#### {answer}"
        for a, b in product((first, -first), (second, -second))
        if start + a + b == answer
    ]
    return Problem(question, question, answer=str(answer), solution=solutions[0] if len(solutions) == 1 else None)


class OneDnnLinear(torch.autograd.Function):
    """Still float32. On an AMD CPU it halves the time of a step, as MKL leaves AVX-512 unused there."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _times_transposed(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = context.saved_tensors
        by_weight = _times_transposed(gradient.flatten(0, -2).T, inputs.flatten(0, -2).T)
        return _times_transposed(gradient, weight.T), by_weight


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, None, "none", [], "")


def _linear(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    outputs = OneDnnLinear.apply(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias


def train_and_score(demo: Demo, grader: Grader, epochs: float, seed: int, arm: str, output: Path) -> dict:
    settings, losses, started = demo.settings, [], time.process_time()
    assert settings.sft
    job = Job(
        model=settings.model,
        compute=settings.compute.model_copy(update={"precision": arm}),
        output=output,
        seed=seed,
        report=lambda step, steps, metrics: losses.append(round(metrics["loss"], 4)),
    )
    on_cpu = pick_hardware(job.compute).device.type == "cpu" and torch.backends.mkldnn.is_available()
    with (
        patch.object(torch.nn.Linear, "forward", _linear) if on_cpu and arm == "float32" else nullcontext(),
    ):
        train_sft(job, settings.sft.model_copy(update={"epochs": epochs, "validate_every": None}), demo.train)
    figures = {}
    for decoding in PRECISIONS if seed < SEEDS_DECODED_TWICE else PRECISIONS[:1]:
        figures |= score(demo, grader, job.model_of(output), decoding)
    shutil.rmtree(output)
    return {"figures": figures, "training_loss": losses, "cpu_seconds": round(time.process_time() - started)}


def score(demo: Demo, grader: Grader, model: ModelSettings, precision: str) -> dict[str, float]:
    compute, chat = demo.settings.compute.model_copy(update={"precision": precision}), Chat(model)
    # The larger set would cost as much as the training to decode in float32.
    sets = {"validation": demo.validation} | ({"fresh": demo.fresh} if precision == "bfloat16" else {})
    figures, limit = {}, demo.settings.evaluation.max_new_tokens
    with closing(open_engine(model, compute, chat.stop_ids)) as engine:
        collector = Collector(BatchSampler(engine), graded_answers(grader), chat, limit, 0.0, "zero")
        for name, problems in sets.items():
            groups = collector.collect([[PlannedEpisode.keyed(problem)] for problem in problems])
            figures[f"{name} score in {precision}"] = 100 * fmean(episode.earned for [episode] in groups)
    samples = demonstrations([each for each in demo.fresh if each.solution][:LOSS_ROWS], chat)
    with torch.no_grad():
        logprobs_S = Scorer.frozen(model, pick_hardware(compute))(samples, 1.0).logprobs_S
    return figures | {f"held-out loss in {precision}": -logprobs_S.mean().item()}


def first_update(demo: Demo) -> dict[str, float]:
    """Tells the rounding of the arithmetic from that of the weights, which the forward pass reads in bfloat16."""
    settings, gradients = demo.settings, {}
    assert settings.sft
    job = Job(model=settings.model, compute=settings.compute.model_copy(update={"precision": "float32"}), output=Path())
    trainer = SftTrainer(job, settings.sft, Stream(demo.train, 0), steps=len(demo.train))
    policy, learner = trainer.policy, trainer.learner
    first, second = (trainer.stream.take(trainer.batch_size) for _ in range(2))
    for precision in PRECISIONS:
        policy.hardware = replace(policy.hardware, dtype=getattr(torch, precision))
        loss = learner.accumulate([learner.imitation(demonstrations(first, policy.chat))])["loss"]
        gradients[precision] = [each.grad for each in learner.parameters.values()]
    error = sum((ours - exact).square().sum() for ours, exact in zip(*gradients.values(), strict=True))
    length = sum(exact.square().sum() for exact in gradients["float32"])
    figures = {"gradient's relative error": (error / length).sqrt().item()}
    size = sum(weight.numel() for weight in learner.weights.values())
    figures["next loss before the update"] = trainer.loss_on(second)
    start = {name: weight.bfloat16() for name, weight in learner.weights.items()}
    learner.apply_gradient(0, loss)
    figures["next loss after it"] = trainer.loss_on(second)
    updated = {name: weight.clone() for name, weight in learner.weights.items()}
    for way, rounding in (("to nearest", Tensor.bfloat16), ("at random", round_at_random)):
        for name, weight in learner.weights.items():
            weight.copy_(rounding(updated[name]))
        changed = sum(int((weight != start[name]).sum()) for name, weight in learner.weights.items())
        figures[f"share of weights changed, rounded {way}"] = changed / size
        figures[f"next loss, rounded {way}"] = trainer.loss_on(second)
    return figures


def round_at_random(weight: Tensor) -> Tensor:
    """To one of the two neighbours in bfloat16, so that the mean is the weight."""
    noise = torch.randint(2**16, weight.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return ((weight.view(torch.int32) + noise.to(weight.device)) & -(2**16)).view(torch.float32)


def paired(first: list[float], second: list[float]) -> dict[str, Any]:
    """The mean of the first less the second, with Student's 95% interval over the pairs."""
    differences = [one - other for one, other in zip(first, second, strict=True)]
    mean, count = fmean(differences), len(differences)
    reach = float(student.ppf(0.975, count - 1)) * stdev(differences) / count**0.5
    return {"means": [fmean(first), fmean(second)], "difference": mean, "interval": [mean - reach, mean + reach]}


def compare(runs: dict[str, list[dict]]) -> dict[str, dict[str, Any]]:
    rows = {}
    for name in ("validation score", "fresh score", "held-out loss"):
        columns = ([run["figures"][f"{name} in bfloat16"] for run in runs[arm]] for arm in PRECISIONS)
        rows[f"trained {' - '.join(PRECISIONS)}: {name}"] = paired(*columns)
    twice = [run["figures"] for arm in PRECISIONS for run in runs[arm][:SEEDS_DECODED_TWICE]]
    for name in ("validation score", "held-out loss"):
        columns = ([figures[f"{name} in {precision}"] for figures in twice] for precision in PRECISIONS)
        rows[f"decoded {' - '.join(PRECISIONS)}: {name}"] = paired(*columns)
    return rows


def measure(folder: Path, seeds: int, epochs: float) -> dict[str, Any]:
    demo, runs = prepare_demo(folder / "workspace"), {arm: [] for arm in PRECISIONS}
    if not (probe := folder / "first-update.json").exists():
        write_json(probe, first_update(demo))
    with open_grader(demo.settings.evaluation_rewards, None) as grader:
        for seed, arm in product(range(seeds), PRECISIONS):
            if not (path := folder / f"{epochs:g}-epochs-{seed}-{arm}.json").exists():
                write_json(path, train_and_score(demo, grader, epochs, seed, arm, folder / "trained"))
            runs[arm].append({"seed": seed, **read_json(path)})
            print(f"seed {seed}, {arm}: {runs[arm][-1]['figures']}", flush=True)
    rows = {"sft": len(demo.train), "validation": len(demo.validation), "fresh": len(demo.fresh), "loss": LOSS_ROWS}
    setup = {"epochs": epochs, "rows": rows, "torch": torch.__version__}
    return setup | {
        "paired": compare(runs),
        "first_update": read_json(probe),
        "runs": runs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--epochs", type=float, default=1.0, help="the recipe itself takes 4")
    parser.add_argument("--folder", type=Path, default=Path("build/precision"))
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results.json"))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error("an interval needs at least two seeds")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with redirect_stdout(sys.stderr):
        results = measure(arguments.folder.resolve(), arguments.seeds, arguments.epochs)
    write_json(arguments.output, results)
    if arguments.json:
        print(json.dumps(results))
        return
    for name, row in results["paired"].items():
        interval = ", ".join(f"{end:+.3f}" for end in row["interval"])
        print(f"{name:50}{row['difference']:+.3f} [{interval}]")
    for name, figure in results["first_update"].items():
        print(f"first update: {name}: {figure:.4f}")


if __name__ == "__main__":
    main()

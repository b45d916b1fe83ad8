"""Cloning, PPO and guided PPO on the `gridworld` recipe's task, over three seeds.

python -m benchmarks.episodes [--task fetch|one-object] [--arms NAME ...] [--seeds N] [--jobs N] [--json]

In `fetch` the instruction names one of two objects. In `one-object` there is nothing to choose, and plain PPO learns.
Finished runs are kept under build/benchmarks, and the same command resumes. Delete that folder to measure again.
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.workloads import CACHE
from nudgeflow.algorithms import Algorithm
from nudgeflow.config.actions import ActionRange
from nudgeflow.config.loading import parse_settings, read_params, recipe_file
from nudgeflow.config.settings import Settings
from nudgeflow.config.training import Phase
from nudgeflow.data.demonstrations.files import write_demonstrations
from nudgeflow.data.demonstrations.ingest import ingest_demonstrations, prepare_episodes
from nudgeflow.envs.gridworld import expert_steps
from nudgeflow.envs.gym import GymEnvs
from nudgeflow.evaluation.evaluator import SavedModel, open_evaluator
from nudgeflow.models.loading import task_model
from nudgeflow.problem import read_problems
from nudgeflow.system.commands import quieten_dependencies
from nudgeflow.system.files import digest_value, read_json, write_json
from nudgeflow.training import Job, PhaseInputs, train_rl, train_sft

SETS = {"heldout": "holdout", **{name: f"benchmarks/{name}" for name in ("language", "vision", "action", "swapped")}}
TASKS = {
    "fetch": ["environment.shifts.swapped={options: {name_other: true}}"],
    # RL starts from nothing here, as any cloning at all would already solve it.
    "one-object": ["environment.options={objects: 1}", "rl.warm_start=null", "sft.epochs=4", "rl.phases.0.steps=24"],
}
TARGETS = {"fetch": 0.85, "one-object": 0.85}  # of success on validation
ARMS = ("start", "cloning", "ppo", "ppo-from-clone", "refkl", "databc", "imitation")


class NoAdvantage(Algorithm):
    """Turns the PPO term off, and with it the value loss."""

    def score_group(self, rewards_G: torch.Tensor, group: Any, step: int) -> torch.Tensor:
        return torch.zeros_like(rewards_G)


def phase_of(arm: str, settings: Settings) -> Phase:
    """Every arm has the recipe's sizes and rates, and the guided ones its schedule."""
    recipe = settings.rl.phases[0].model_dump(exclude={"method", "explore", "loss"})
    schedule = {key: value for key, value in recipe.pop("guidance").items() if key not in ("kind", "batch_size")}
    changes = {
        "ppo": {"method": "ppo"},
        "ppo-from-clone": {"method": "ppo"},
        "refkl": {"method": "refkl", "guidance": schedule},
        "databc": {"method": "databc", "guidance": schedule | {"batch_size": 64}},
        "imitation": {"method": "refkl", "guidance": schedule | {"hold_until": 1, "off_at": 1}}
        | {"advantage": f"{__name__}:NoAdvantage"},
    }
    return Phase(**recipe | changes[arm] | {"validate_every": max(1, recipe["steps"] // 8), "validation_problems": 200})


class Study:
    def __init__(self, task: str, overrides: list[str]) -> None:
        self.task, self.settings = task, parse_settings(read_params(recipe_file("gridworld"), TASKS[task] + overrides))
        self.root = CACHE / "episodes" / task
        self.prepared = self.root / "prepared"

    def prepare(self) -> None:
        settings = self.settings
        if not (self.prepared / "done.json").exists():
            for folder in ("demonstrations", "ingested"):
                (self.root / folder).mkdir(parents=True, exist_ok=True)
            steps = expert_steps(settings.sample_data.rows, **settings.gym.options)
            write_demonstrations(self.root / "demonstrations/expert.parquet", steps, ActionRange(discrete=4))
            ingest_demonstrations({"sample": self.root / "demonstrations"}, self.root / "ingested")
            sizes = prepare_episodes(settings.data, settings.gym, (4, 0), self.root / "ingested", self.prepared)
            write_json(self.prepared / "done.json", sizes)

    def problems(self, name: str) -> list[Any]:
        return list(read_problems(self.prepared / f"{name}.jsonl"))

    def folder(self, arm: str, seed: int) -> Path:
        settings = self.settings
        cloning = [each and each.model_dump() for each in (settings.sft, settings.rl.warm_start)]
        made_from = cloning if arm in ("start", "cloning") else [cloning, phase_of(arm, settings).model_dump()]
        return self.root / f"{arm}-{seed}-{digest_value(made_from)[:8]}"

    def run(self, arm: str, seed: int, sets: dict[str, str]) -> dict[str, Any]:
        quieten_dependencies()
        if not (result := (output := self.folder(arm, seed)) / "result.json").exists():
            started, model = time.process_time(), task_model(self.settings, self.prepared)
            curve = self._train(arm, Job(model=model, compute=self.settings.compute, output=output, seed=seed))
            reached = (steps for steps, score in curve if score >= TARGETS[self.task])
            write_json(
                result,
                {
                    "env_steps_to_target": next(reached, None),
                    "curve": curve,
                    "cpu_seconds": round(time.process_time() - started),
                },
            )
        return read_json(result) | {name: self._score(output, file) for name, file in sets.items()}

    def _train(self, arm: str, job: Job) -> list[tuple[int, float]]:
        settings = self.settings
        if arm in ("start", "cloning"):
            if sft := settings.sft if arm == "cloning" else settings.rl.warm_start:
                train_sft(job, sft, self.problems("sft"))
            return []
        clone, start = (self.folder(each, job.seed) for each in ("cloning", "start"))
        inputs = PhaseInputs(
            start=clone if arm == "ppo-from-clone" else start if settings.rl.warm_start else None, reference=clone
        )
        with closing(GymEnvs(settings.gym)) as env, closing(GymEnvs(settings.gym, scoring=True)) as scoring:
            inputs = replace(
                inputs,
                env=env,
                validation_env=scoring,
                validation=self.problems("validation"),
                demonstrations=self.problems("sft"),
            )
            curve = train_rl(job, phase_of(arm, settings), self.problems("train"), None, inputs)["validation"]["curve"]
        return list(zip(curve["tokens"], curve["score"], strict=True))  # an action is one token

    def _score(self, output: Path, file: str) -> float | None:
        if not (self.prepared / f"{file}.jsonl").exists():
            return None
        if not (kept := output / f"{Path(file).name}.json").exists():
            model = SavedModel("", "", lambda: output / "model" if (output / "model").exists() else None)
            with open_evaluator(
                self.settings, task_model(self.settings, self.prepared), None, progress=lambda *_: None
            ) as evaluator:
                write_json(
                    kept, round(fmean(each.reward for [each] in evaluator.run(model, file, self.problems(file))), 3)
                )
        return read_json(kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=TASKS, default="fetch")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=YAML", help="over the recipe's settings")
    parser.add_argument("--tuning", action="store_true", help="use other seeds, and score validation alone")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    study, sets = Study(arguments.task, arguments.set), {"validation": "validation"} if arguments.tuning else SETS
    study.prepare()
    seeds, runs = [100 * arguments.tuning + seed for seed in range(arguments.seeds)], {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for arms in (ARMS[:2], [arm for arm in arguments.arms if arm not in ARMS[:2]]):  # the clones come first
            started = {arm: [pool.submit(study.run, arm, seed, sets) for seed in seeds] for arm in arms}
            runs |= {arm: [each.result() for each in futures] for arm, futures in started.items()}
    arms = {arm: {key: [run[key] for run in own] for key in own[0]} for arm, own in runs.items()}
    if arguments.json:
        print(json.dumps({"task": arguments.task, "arms": arms}))
        return
    for arm, figures in arms.items():
        print(arm, {key: value for key, value in figures.items() if key != "curve"})

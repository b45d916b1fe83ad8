"""Does RL beat supervised training that is given the same labels, time and tuning?

python -m benchmarks.payoff [--tasks NAME ...] [--data FOLDER] [--jobs N] [--tuning] [--json]

All arms go on from one converged SFT model. Each tries three learning rates, and the best on validation is run with
three other seeds. Only then is the test set read.
With --tuning it never is, and results.json is not written.
Finished runs are kept under build/benchmarks, and the same command resumes. Delete that folder to measure again.
"""

import argparse
import json
import multiprocessing
import shutil
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.payoff.arms import PHASES, SUPERVISED, converge, train_on
from benchmarks.payoff.tasks import TASKS, Splits
from benchmarks.workloads import CACHE, DATA
from nudgeflow.evaluation.evaluator import SavedModel, open_evaluator
from nudgeflow.system.commands import quieten_dependencies
from nudgeflow.system.files import digest_value, read_json, write_json
from nudgeflow.training import Job
from nudgeflow.training.job import MODEL_FOLDER

RESULTS = Path(__file__).with_name("results.json")
TUNING_SEED, SEEDS = 100, (0, 1, 2)
TUNING_MARKS, MARKS = (0.2, 0.4), (0.25, 0.5, 1)  # the shares of a task's time after which a run is validated
RESAMPLES = 10_000
DIAGNOSIS = ("reward", "varied_group_share", "failed_group_share", "entropy")


@dataclass(frozen=True)
class Run:
    task: str
    data: Path
    arm: str
    rate: float
    seed: int
    start: "Run | None" = None

    @property
    def splits(self) -> Splits:
        return Splits(TASKS[self.task], self.data, CACHE / "payoff" / self.task / "workspace")

    @property
    def marks(self) -> list[float]:
        return [TASKS[self.task].seconds * share for share in (TUNING_MARKS if self.seed == TUNING_SEED else MARKS)]

    @property
    def folder(self) -> Path:
        task, settings = TASKS[self.task], self.splits.settings
        timed = self.start and [self.marks, PHASES.get(self.arm), settings.rl.model_dump(), self.start.folder.name]
        made_from = digest_value([task.solutions, settings.sft.model_dump(), timed])
        return CACHE / "payoff" / self.task / f"{self.arm}-{self.rate:g}-{self.seed}-{made_from[:8]}"

    def train(self) -> dict[str, Any]:
        if not (result := self.folder / "result.json").exists():
            quieten_dependencies()
            settings = (splits := self.splits).settings
            compute = settings.compute.model_copy(update={"threads": 1})
            job = Job(model=settings.model, compute=compute, output=self.folder, seed=self.seed)
            if self.start:
                write_json(result, train_on(splits, self.arm, self.rate, job, self.start.folder, self.marks))
            else:
                write_json(result, converge(splits, self.rate, job))
            if self.start and self.seed == TUNING_SEED:
                shutil.rmtree(self.folder / MODEL_FOLDER)
        return read_json(result)

    def test(self) -> list[float]:
        """The score of each problem. An answer that cannot be graded has none of the credit."""
        if not (result := self.folder / "test.json").exists():
            quieten_dependencies()
            splits, model = self.splits, SavedModel(self.arm, "", lambda: self.folder / MODEL_FOLDER)
            with open_evaluator(splits.settings, splits.settings.model, None, progress=lambda *_: None) as evaluator:
                answers = evaluator.run(model, "test", splits.test)
                write_json(result, [evaluator.metric.score(episode.earned) or 0.0 for [episode] in answers])
        return read_json(result)


def tune(pool: Executor, task: str, data: Path) -> tuple[dict[str, Run], dict[str, dict[str, float]]]:
    """Each arm's best run, and the validation score of every rate."""
    tuned = {"sft": _tune_arm(pool, task, data, None, "sft")}
    arms, from_sft = TASKS[task].arms, partial(_tune_arm, pool, task, data, tuned["sft"][0])
    with ThreadPoolExecutor() as together:  # so that no worker waits for another arm's last run
        tuned |= zip(arms, together.map(from_sft, arms), strict=True)
    return {arm: best for arm, (best, _) in tuned.items()}, {arm: scores for arm, (_, scores) in tuned.items()}


def _tune_arm(pool: Executor, task: str, data: Path, start: Run | None, arm: str) -> tuple[Run, dict[str, float]]:
    rates = TASKS[task].rl_rates if arm in PHASES else TASKS[task].sft_rates
    tried = [Run(task, data, arm, rate, TUNING_SEED, start) for rate in rates]
    for _ in range(2):  # a best rate at an end of the range earns one more beyond it
        merits = dict(zip(tried, map(_merit, pool.map(Run.train, tried)), strict=True))
        best = max(merits, key=merits.__getitem__)
        beyond = {rates[0]: rates[0] / 3, rates[-1]: rates[-1] * 3}.get(best.rate)
        tried += [replace(best, rate=beyond)] if beyond else []
    return best, {f"{run.rate:g}": round(merit, 4) for run, merit in merits.items()}


def _merit(result: dict[str, Any]) -> float:
    """For a timed run, the mean of its curve, which is less noisy than its best point."""
    return fmean(result["curve"]["score"]) if "mean_metrics" in result else result["validation"]


def contest(pool: Executor, best: dict[str, Run]) -> dict[str, Any]:
    runs = {arm: [replace(run, seed=seed) if run.start else run for seed in SEEDS] for arm, run in best.items()}
    trained = _for_each(pool, Run.train, runs)
    validation = {arm: [each["validation"] for each in own] for arm, own in trained.items()}
    supervised, rl = (
        max((arm for arm in runs if (arm in SUPERVISED) == is_supervised), key=lambda arm: fmean(validation[arm]))
        for is_supervised in (True, False)
    )
    scores = {arm: np.array(own) for arm, own in _for_each(pool, Run.test, runs).items()}
    return {
        "arms": {arm: own.mean(1).round(4).tolist() for arm, own in scores.items()},
        "best_supervised": supervised,
        "best_rl": rl,
        "rl_gain": mean_with_interval(scores[rl] - scores[supervised]),
        "test_problems": scores[rl].shape[1],
        "validation": validation,
        "diagnosis": {
            arm: {name: round(fmean(each["mean_metrics"][name] for each in own), 4) for name in DIAGNOSIS}
            for arm, own in trained.items()
            if arm in PHASES
        },
        "learning_rates": {arm: run.rate for arm, run in best.items()},
        "curves": {
            arm: [
                {name: np.round(each["curve"][name], 4).tolist() for name in ("cpu_seconds", "score")} for each in own
            ]
            for arm, own in trained.items()
        },
    }


def _for_each(pool: Executor, work: Callable[[Run], Any], runs: dict[str, list[Run]]) -> dict[str, list[Any]]:
    """Once for each distinct run, since the three entries of `sft` are one."""
    distinct = list(dict.fromkeys(run for own in runs.values() for run in own))
    results = dict(zip(distinct, pool.map(work, distinct), strict=True))
    return {arm: [results[run] for run in own] for arm, own in runs.items()}


def mean_with_interval(gains_SP: np.ndarray) -> dict[str, Any]:
    """The 95% interval resamples both the seeds and the problems."""
    rng, (seeds, problems) = np.random.default_rng(0), gains_SP.shape
    weights_RS, weights_RP = (rng.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in (seeds, problems))
    means_R = ((weights_RS @ gains_SP) * weights_RP).sum(1)
    return {"mean": round(gains_SP.mean(), 4), "interval": np.quantile(means_R, [0.025, 0.975]).round(4).tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), default=DATA)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--json", action="store_true")
    arguments, results = parser.parse_args(), {}
    for name in arguments.tasks:
        Splits(task := TASKS[name], arguments.data, CACHE / "payoff" / name / "workspace")
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
            best, tuning = tune(pool, name, arguments.data)
            results[name] = {"solutions": task.solutions, "seconds": task.seconds, "tuning": tuning}
            if not arguments.tuning:
                results[name] |= contest(pool, best)
                write_json(RESULTS, (read_json(RESULTS) if RESULTS.exists() else {}) | results)
    shown = {name: {key: value for key, value in own.items() if key != "curves"} for name, own in results.items()}
    print(json.dumps(shown, indent=None if arguments.json else 2))

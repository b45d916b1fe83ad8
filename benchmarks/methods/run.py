"""Races the methods at equal CPU time, after equal tuning. It takes about two core-hours, and resumes.

python -m benchmarks.methods [--tasks TASK …] [--arms ARM …] [--seeds N] [--json]
"""

import argparse
import json
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.methods.contests import CONTESTS, Contest, Like
from benchmarks.methods.race import Settings, Task, race, score_at_start
from nudgeflow.comparison.results import estimate, points
from nudgeflow.system.commands import quieten_dependencies
from nudgeflow.system.files import digest_value, read_json, write_json

SEEDS, TUNING_SEED = 5, 100
MOST_DOUBLINGS = 3


@dataclass
class Judging:
    """One contest. Each run is kept in the folder."""

    name: str
    contest: Contest
    folder: Path
    seeds: int

    @cached_property
    def task(self) -> Task:
        return self.contest.task(self.folder)

    def raced(self, settings: Settings, seed: int, split: str, seconds: float | None = None) -> dict[str, Any]:
        arguments = (settings, seed, seconds or self.contest.seconds, split)
        if not (path := self.folder / "runs" / self.name / f"{digest_value(arguments)[:16]}.json").exists():
            write_json(path, race(self.task, *arguments) | {"arguments": arguments})
        return dict(read_json(path))

    def on_validation(self, settings: Settings) -> float:
        return float(self.raced(settings, TUNING_SEED, "validation")["scores"][-1])

    def tuned(self, arm: str) -> Settings:
        """The better variant at the first rate. Then its rate is doubled or halved for as long as that gains."""
        if other := self.contest.tuned_on:
            return replace(self, name=other, contest=CONTESTS[other]).tuned(arm)
        variants = self.contest.arms[arm]
        if isinstance(variants, Like):
            settings, other = self.tuned(variants.arm) | variants.changes, variants.teacher_tokens_of
            return settings | ({"budget_tokens": round(self.measure(other)["teacher_tokens"])} if other else {})
        best = max((each | {"learning_rate": self.contest.first_rate} for each in variants), key=self.on_validation)
        for _ in range(MOST_DOUBLINGS):
            neighbours = [best | {"learning_rate": factor * best["learning_rate"]} for factor in (0.5, 2)]
            best = max([best, *neighbours], key=self.on_validation)
        return best

    def measure(self, arm: str) -> dict[str, Any]:
        settings, seconds = self.tuned(arm), getattr(self.contest.arms[arm], "seconds", None)
        runs = [self.raced(settings, seed, "test", seconds) for seed in range(self.seeds)]
        names = [name for name in runs[0] if name not in ("scores", "arguments") and all(name in run for run in runs)]
        by_lap = [round(fmean(scores), 3) for scores in zip(*(run["scores"] for run in runs), strict=True)]
        means = {name: float(f"{fmean(run[name] for run in runs):.4g}") for name in names}
        return {"scores": [run["scores"][-1] for run in runs], "by_third": by_lap, "settings": settings, **means}

    def results(self, only: list[str] | None) -> dict[str, Any]:
        arms, differences = {}, {}
        for arm in [each for each in self.contest.arms if not only or each in only]:
            arms[arm] = self.measure(arm)
            print(f"{self.name:<18}{arm:<34}{points(estimate(arms[arm]['scores']))}", file=sys.stderr, flush=True)
        for ours, other in [pair for pair in self.contest.pairs if set(pair) <= arms.keys()]:
            gains = [a - b for a, b in zip(arms[ours]["scores"], arms[other]["scores"], strict=True)]
            differences[name := f"{ours} minus {other}"] = points(estimate(gains), "+")
            print(f"{self.name:<18}{name:<34}{differences[name]}", file=sys.stderr, flush=True)
        start = score_at_start(self.task)
        return {"seconds": self.contest.seconds, "start": start, "differences": differences, "arms": arms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=list(CONTESTS), default=list(CONTESTS))
    parser.add_argument("--arms", nargs="+", metavar="ARM")
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--folder", type=Path, default=Path("build/methods"), help="where models and runs are kept")
    parser.add_argument("--json", action="store_true")
    given, results = parser.parse_args(), {}
    quieten_dependencies()
    for name in given.tasks:
        results[name] = Judging(name, CONTESTS[name], given.folder, given.seeds).results(given.arms)
    if (given.tasks, given.arms, given.seeds) == (list(CONTESTS), None, SEEDS):
        write_json(Path(__file__).with_name("results.json"), results)
    if given.json:
        print(json.dumps(results))

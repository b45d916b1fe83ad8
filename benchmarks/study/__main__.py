"""Answers the questions of its README with `nudgeflow compare`, on the `study` recipe.

Each method first tries the same learning rates, on tuning seeds and on validation only. Five other seeds are then
reported. Time is the CPU time of the training process, on one thread. Stop it at any moment: the same command resumes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.study import arms as design
from benchmarks.study import report
from benchmarks.study.arms import ARMS, Phase, Question
from nudgeflow.comparison.results import EQUAL_TIME, Run, summarise
from nudgeflow.config.loading import recipe_file

ROOT = Path(__file__).resolve().parents[2]
CLOCK = "cpu_seconds"
MAWPS_FILES = {"mawps": "mawps/train.jsonl", "mawps-test": "mawps/test.jsonl", "svamp": "svamp/test.jsonl"}

Methods = dict[str, list[Phase] | str]


@dataclass
class Lab:
    """A workspace, in which `jobs` comparisons run at once."""

    root: Path
    jobs: int
    settings: Sequence[str] = ()

    def set_up(self, recipe: str) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        if not (self.root / "params.yaml").exists():
            self.nudgeflow("init", ".", "--recipe", recipe)
        shutil.copyfile(recipe_file(recipe), self.root / "params.yaml")

    def nudgeflow(self, *arguments: str) -> str:
        command, environment = [sys.executable, "-m", "nudgeflow", *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=self.root, env=environment, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            sys.exit(done.returncode)
        return done.stdout

    def compare(self, methods: Methods, seeds: range, *options: str) -> dict[str, Any]:
        named = [f"{name}={json.dumps(method)}" for name, method in methods.items()]
        options += (f"--seeds={len(seeds)}", f"--first-seed={seeds[0]}", f"--steps={design.STEPS}", "--cpu-time")
        options += tuple(f"--set={setting}" for setting in self.settings)
        shares = [named[job :: self.jobs] for job in range(min(self.jobs, len(named)))]
        with ThreadPoolExecutor(self.jobs) as pool:
            parts = list(pool.map(lambda own: json.loads(self.nudgeflow("compare", *own, *options, "--json")), shares))
        runs = [run for name in methods for part in parts for run in part["runs"] if run["method"] == name]
        return {"methods": methods, "before_rl": parts[0]["before_rl"], "runs": runs}

    def tune(self, candidates: dict[str, dict[float, list[Phase]]]) -> dict[str, dict[float, list[Run]]]:
        """The runs of each method at each of its rates. They see no benchmark."""
        methods: Methods = {f"{name}_{rate}": each for name, own in candidates.items() for rate, each in own.items()}
        runs = self.compare(methods, design.TUNING_SEEDS, "--validation-only")["runs"]
        return {
            name: {rate: [run for run in runs if run["method"] == f"{name}_{rate}"] for rate in own}
            for name, own in candidates.items()
        }


def validation(runs: Sequence[Run]) -> float:
    """The mean over the curve's second half, which is steadier than its last point."""
    return fmean(fmean(run["curve"]["score"][len(run["curve"]["score"]) // 2 :]) for run in runs)


def seconds(runs: Sequence[Run]) -> float:
    return fmean(run["curve"][CLOCK][-1] for run in runs)


def best_rate(tried: dict[float, list[Run]]) -> float:
    return max(tried, key=lambda rate: validation(tried[rate]))


def tuning_record(tried: dict[str, dict[float, list[Run]]]) -> dict[str, Any]:
    scores = {name: {f"{rate:g}": validation(runs) for rate, runs in own.items()} for name, own in tried.items()}
    return {"tuning": {"seeds": list(design.TUNING_SEEDS), "validation": scores}}


def tune_arms(lab: Lab, names: Sequence[str]) -> dict[str, dict[float, list[Run]]]:
    """An arm that does best at an end of the grid tries one rate beyond it."""

    def tune(rates: Mapping[str, Sequence[float]]) -> dict[str, dict[float, list[Run]]]:
        return lab.tune({name: {rate: ARMS[name].at(rate, design.STEPS) for rate in rates[name]} for name in rates})

    tried = tune(dict.fromkeys((ARMS[name].rate_of or name for name in names), design.RATES))
    beyond = {design.RATES[0]: design.RATES[0] / 2, design.RATES[-1]: design.RATES[-1] * 2}
    further = {name: [beyond[best_rate(own)]] for name, own in tried.items() if best_rate(own) in beyond}
    extra = tune(further) if further else {}
    return {name: own | extra.get(name, {}) for name, own in tried.items()}


def at_equal_samples(lab: Lab, question: Question) -> dict[str, Any]:
    tried = tune_arms(lab, question.arms)
    rates = {name: best_rate(tried[ARMS[name].rate_of or name]) for name in question.arms}
    methods: Methods = {name: ARMS[name].at(rate, design.STEPS) for name, rate in rates.items()}
    return lab.compare(methods, design.SEEDS) | tuning_record(tried) | {"contrasts": question.contrasts}


def at_equal_time(lab: Lab) -> dict[str, Any]:
    """Question 5. The tuning runs name the best single method, and say how many steps take as long as GRPO's."""
    tried = tune_arms(lab, [*design.SINGLE_METHODS, *design.SCHEDULES])
    rates = {name: best_rate(own) for name, own in tried.items()}
    chosen = {name: tried[name][rate] for name, rate in rates.items()}
    singles = summarise([run for name in design.SINGLE_METHODS for run in chosen[name]], CLOCK)["methods"]
    best = max(singles, key=lambda method: method["scores"][EQUAL_TIME]["mean"])["name"].rpartition("_")[0]
    methods: Methods = {
        name: ARMS[name].at(rates[name], round(design.STEPS * seconds(chosen["grpo"]) / seconds(chosen[name])))
        for name in ("grpo", best, *design.SCHEDULES)
    }
    schedules = {name: methods[name] for name in design.SCHEDULES}
    schedules |= {f"{name}-own-rates": at_own_rates(phases, rates) for name, phases in schedules.items()}
    contrasts = [(name, best) for name in schedules if best != "grpo"]
    methods |= schedules
    return lab.compare(methods, design.SEEDS) | tuning_record(tried) | {"contrasts": contrasts}


def at_own_rates(phases: Any, rates: dict[str, float]) -> list[Phase]:
    """One rate for a whole schedule suits only its intervention phase. Here the others take their own method's."""
    return [
        phase if phase["method"] == "mintrl" else phase | {"learning_rate": rates[phase["method"]] / design.UPDATES}
        for phase in phases
    ]


def on_mawps(lab: Lab, data: Path) -> dict[str, Any]:
    """The `mawps` recipe, against as many steps of GRPO as take the same time."""
    lab.set_up("mawps")
    for name, file in MAWPS_FILES.items():
        lab.nudgeflow("data", "add", name, str(data.resolve() / file))

    def grpo(rate: float, steps: int) -> list[Phase]:
        return [design.MAWPS_GRPO | {"learning_rate": rate, "steps": steps}]

    tried = lab.tune({"grpo": {rate: grpo(rate, design.MAWPS_TUNING_STEPS) for rate in design.MAWPS_RATES}})
    methods: Methods = {"grpo": grpo(best_rate(tried["grpo"]), design.MAWPS_GRPO_STEPS), "schedule": "schedule"}
    return lab.compare(methods, design.MAWPS_SEEDS) | tuning_record(tried) | {"contrasts": []}


def run_part(part: str, arguments: argparse.Namespace) -> dict[str, Any]:
    if part == "mawps":
        return on_mawps(Lab(arguments.workspaces / "mawps", arguments.jobs, design.MAWPS_SETTINGS), arguments.data)
    lab = Lab(arguments.workspaces / "study", arguments.jobs)
    lab.set_up("study")
    return at_equal_time(lab) if part == "5" else at_equal_samples(lab, design.QUESTIONS[part])


def main() -> None:
    questions = [*design.QUESTIONS, "5"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*questions, "mawps"], default=questions, help="the parts to run")
    parser.add_argument("--jobs", type=int, choices=range(1, 17), metavar="N", default=1, help="arms at a time")
    parser.add_argument("--data", type=Path, help=f"for mawps: a folder with {', '.join(MAWPS_FILES.values())}")
    parser.add_argument("--workspaces", type=Path, default=ROOT / "build/study", help="where the stages are cached")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if "mawps" in arguments.only and not arguments.data:
        parser.error("the mawps part needs --data")
    measured = {}
    for part in arguments.only:
        measured[part] = run_part(part, arguments) | {"clock": CLOCK}
        report.publish(part, measured[part])
        if not arguments.json:
            print(report.markdown(part, measured[part]))
    if arguments.json:
        print(json.dumps(measured))


if __name__ == "__main__":
    main()

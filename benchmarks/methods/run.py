"""Races the methods at equal CPU time, after equal tuning. It takes hours, and resumes.

python -m benchmarks.methods [--tasks TASK …] [--arms ARM …] [--seconds N] [--seeds N] [--json]
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.methods.chains import MAX_NEW_TOKENS, Models, questions
from benchmarks.methods.race import Settings, Task, race
from nudgeflow.comparison.results import estimate, points
from nudgeflow.system.files import digest_value, read_json, write_json

SECONDS, SEEDS, TUNING_SEED = 60, 5, 100
RATES = (1e-4, 3e-4)
# This teacher writes in the policy's own style, so a token that it finds a third as likely as its best is a mistake.
JUDGED = {"judge": {"kind": "teacher", "min_ratio": 0.3}, "chunk_tokens": MAX_NEW_TOKENS}
WIDE = {"prompts_per_step": 64, "updates_per_step": 8}
# Each arm tries two variants at each rate. With no settings, it is SFT on the teacher's checked answers.
ARMS: dict[str, list[Settings]] = {
    "grpo": [{"method": "grpo", "updates_per_step": 1}, {"method": "grpo", "prompts_per_step": 16}],
    "mintrl": [
        {"method": "mintrl", "explore": JUDGED | {"reviews": 8}},
        {"method": "mintrl", "explore": JUDGED | {"reviews": 16}, "group_size": 2, **WIDE},
    ],
    "nudge": [{"method": "nudge", "explore": JUDGED}, {"method": "nudge", "explore": JUDGED, **WIDE}],
    "opd": [{"method": "opd", "loss": {"teacher_share": share}, "group_size": 1, **WIDE} for share in (0, 1)],
    "distil": [{"batch_size": 16}, {"batch_size": 32}],
}
TEACHERS: dict[str, Callable[[Models], Path]] = {"chains": Models.teacher, "wrong-teacher": Models.wrong_teacher}


def raced(folder: Path, task: Task, *arguments: Any) -> dict[str, Any]:
    """`race`, unless the folder has its result."""
    if not (path := folder / f"{digest_value(arguments)[:16]}.json").exists():
        write_json(path, race(task, *arguments) | {"arguments": arguments})
    return dict(read_json(path))


def measure(folder: Path, task: Task, arm: str, seconds: float, seeds: int) -> list[float]:
    def on_validation(choice: tuple[Settings, float]) -> float:
        return float(raced(folder, task, *choice, TUNING_SEED, seconds, "validation")["score"])

    best = max(product(ARMS[arm], RATES), key=on_validation)
    return [raced(folder, task, *best, seed, seconds, "test")["score"] for seed in range(seeds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=list(TEACHERS), default=list(TEACHERS))
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="of CPU time, for each run")
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--folder", type=Path, default=Path("build/methods"), help="where models and runs are kept")
    parser.add_argument("--json", action="store_true")
    given, results = parser.parse_args(), defaultdict[str, dict[str, list[float]]](dict)
    models, rows = Models(given.folder / "chains"), (questions(20_000, 2), questions(300, 4), questions(1000, 3))
    for name, arm in product(given.tasks, given.arms):
        task = Task(models.policy(), TEACHERS[name](models), *rows)
        scores = results[name][arm] = measure(given.folder / "runs" / name, task, arm, given.seconds, given.seeds)
        print(f"{name:<15}{arm:<10}{points(estimate(scores))}", file=sys.stderr if given.json else sys.stdout)
    if (given.tasks, given.arms, given.seconds, given.seeds) == (list(TEACHERS), list(ARMS), SECONDS, SEEDS):
        write_json(Path(__file__).with_name("results.json"), results)
    if given.json:
        print(json.dumps(results))

"""Learns from simulated thumbs for six nights, and scores on the published test files. It takes hours, and resumes.

python -m benchmarks.feedback [DATA] [--tune] [--seeds N …] [--only ARM …] [--json]
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.feedback.nights import Arm, Season, Task
from nudgeflow.comparison.results import estimate, points
from nudgeflow.system.files import read_json, write_json

NIGHTS, TUNING_SEED = 6, 100
SEEDS = [0, 1, 2]
UPS_RATE = 3e-4  # its best in tuning.json
RATES = (3.75e-5, 7.5e-5, 1.5e-4, 3e-4)
FEW_OLD: dict[str, Any] = {"old_rows": 0.28, "batch_size": 16}  # about as many steps as by default
TUNED = [  # each with its nights
    *((Arm(loss, rate, **FEW_OLD), 1) for loss in ("likelihood", "imitation") for rate in RATES),
    *((Arm(loss, rate, **FEW_OLD), 1) for rate in (2.5e-5, 7.5e-5) for loss in ("kto", "nfpo", "tic-grpo")),
    (Arm("likelihood", 3e-4, **FEW_OLD), NIGHTS),
    (Arm("likelihood", 3e-4), NIGHTS),
]
ARMS = {
    "banking77": {
        "start": None,
        "ups": Arm("imitation", UPS_RATE),
        "ours": Arm(),
        "labels": Arm(sees_labels=True),
        "ours-noisy": Arm(wrong_share=0.1),
    },
    "restaurants8k": {"start": None, "ours": Arm(corrected_share=0.1)},
}
EVERY_SEED = {("banking77", name) for name in ("start", "ups", "ours")}  # the others have only the first

Score = tuple[str, str, float]  # with its task and its arm


def tune(data: Path, folder: Path) -> Iterator[Score]:
    season = Season(Task.read("banking77", data), TUNING_SEED, folder / "tuning")
    yield "banking77", "start", season.score(season.start(), "validation")
    for arm, nights in TUNED:
        name = f"{arm.loss} {arm.rate:g}" + f", {nights} nights, old_rows {arm.old_rows:g}" * (nights > 1)
        yield "banking77", name, season.score(season.after(arm, nights), "validation")


def measure(data: Path, folder: Path, seeds: list[int], only: list[str] | None) -> Iterator[Score]:
    for name, arms in ARMS.items():
        task = Task.read(name, data)
        for seed in seeds:
            season = Season(task, seed, folder / name / str(seed))
            for arm_name, arm in arms.items():
                if (seed == seeds[0] or (name, arm_name) in EVERY_SEED) and arm_name in (only or arms):
                    yield name, arm_name, season.score(season.after(arm, NIGHTS) if arm else season.start(), "test")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", default=Path("../shared/data"))
    parser.add_argument("--tune", action="store_true", help="compare losses and rates on rows of the training file")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--only", nargs="+", choices=list(ARMS["banking77"]))
    parser.add_argument("--folder", type=Path, default=Path("build/feedback"), help="where the models are kept")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    scores = (
        tune(given.data, given.folder) if given.tune else measure(given.data, given.folder, given.seeds, given.only)
    )
    results: dict[str, Any] = defaultdict(lambda: defaultdict(list))
    for task, arm, score in scores:
        results[task][arm].append(score)
        print(f"{task:<15}{arm:<44}{score:.1%}", file=sys.stderr if given.json else sys.stdout, flush=True)
    if {"ours", "ups"} <= (seeds := results["banking77"]).keys():
        gains = [ours - ups for ours, ups in zip(seeds["ours"], seeds["ups"], strict=True)]
        print(f"ours minus ups, over the seeds: {points(estimate(gains), '+')}", file=sys.stderr)
    path = Path(__file__).with_name("tuning.json" if given.tune else "results.json")
    earlier = read_json(path) if given.only and path.exists() else {}
    if given.seeds == SEEDS:
        write_json(path, earlier | {task: earlier.get(task, {}) | arms for task, arms in results.items()})
    if given.json:
        print(json.dumps(results))

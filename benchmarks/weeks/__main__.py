"""Takes banking77 through six weekly files with the README's commands, beside training from scratch."""

import argparse
import json
import platform
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.commands import nudgeflow
from benchmarks.weeks.files import EVENTS, Row, Week, plan_weeks, read_rows, write_rows
from nudgeflow.cli.tables import print_table

HERE = Path(__file__).parent
TUNING_ROWS = 1000


class Team:
    """A workspace of the recipe `classify`. What it has measured is kept in its folder, so a stopped run goes on."""

    def __init__(self, root: Path, test: Path, overrides: list[str]) -> None:
        self.root, self.test = root, test
        self.options = [word for override in overrides for word in ("--set", override)]
        if not root.exists():
            root.mkdir(parents=True)
            nudgeflow(self.root, "init", ".", "--recipe", "classify")

    def retrain(self, name: str, rows: list[Row]) -> dict[str, Any]:
        if not (kept := self.root / f"{name}.json").exists():
            nudgeflow(
                self.root, "data", "add", "examples", write_rows(self.root.parent / f"{name}.csv", rows), "--append"
            )
            started = time.monotonic()
            run = json.loads(nudgeflow(self.root, "run", "--json", *self.options))
            seconds = time.monotonic() - started
            score = self.score(run["aliases"]["champion"])
            kept.write_text(json.dumps(run | {"seconds": seconds, "score": score}))
        return dict(json.loads(kept.read_text()))

    def score(self, version: int) -> float:
        """On the test file, which no run is given."""
        if not (kept := self.root / f"version-{version}.json").exists():
            nudgeflow(self.root, "data", "add", "test", self.test)
            on_test = ["--set", "data.benchmarks=[test]", "--on", "test", "--json", *self.options]
            kept.write_text(nudgeflow(self.root, "evaluate", str(version), *on_test))
        return float(json.loads(kept.read_text())["sets"]["test"][str(version)]["score"])


def figures(week: Week, run: dict[str, Any], scratch: dict[str, Any] | None) -> dict[str, Any]:
    def steps(of: dict[str, Any]) -> int:
        return int(next(stage["result"]["steps"] for stage in of["stages"] if stage["name"] == "sft"))

    return {
        "event": week.event,
        "rows": len(week.export),
        "outcome": run["gate"]["outcome"],
        "challengers": {each["version"]: each["outcome"] for each in run["gate"]["challengers"]},
        "champion_version": run["aliases"]["champion"],
        "champion": run["score"],
        "from_scratch": scratch and scratch["score"],
        "cost_ratio": scratch and run["seconds"] / scratch["seconds"],
        "steps_ratio": scratch and steps(run) / steps(scratch),
        "seconds": run["seconds"],
        "from_scratch_seconds": scratch and scratch["seconds"],
        "reason": run["gate"]["reason"],
    }


def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    rows, test = read_rows(arguments.data / "train.csv"), (arguments.data / "test.csv").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.tuning:
        random.Random(0).shuffle(rows)
        rows, test = rows[TUNING_ROWS:], write_rows(folder / "tuning.csv", rows[:TUNING_ROWS])
    weeks = plan_weeks(rows, arguments.events, arguments.seed)
    team = Team(folder / "-".join(arguments.events), test, arguments.overrides)
    scratch = {}
    for number in arguments.from_scratch:
        good = weeks[number - 1].good_rows
        anew = Team(folder / f"scratch-{len(good)}", test, arguments.overrides)
        scratch[number] = anew.retrain("all", sorted(good))
    runs = [team.retrain(f"week{number}", week.export) for number, week in enumerate(weeks, 1)]
    return {
        "weeks": [figures(week, runs[place], scratch.get(place + 1)) for place, week in enumerate(weeks)],
        "seed": arguments.seed,
        "overrides": arguments.overrides,
        "machine": platform.machine(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=HERE.parents[2] / "shared/data/banking77")
    parser.add_argument("--folder", type=Path, help="keep the workspaces here, and go on from what it holds")
    parser.add_argument("--events", nargs=len(EVENTS), choices=sorted(set(EVENTS)), default=list(EVENTS))
    parser.add_argument("--from-scratch", metavar="WEEK", type=int, nargs="*", default=range(len(EVENTS), 0, -1))
    parser.add_argument("--tuning", action="store_true", help="score on training rows that are set aside")
    parser.add_argument("--set", dest="overrides", metavar="KEY=YAML", action="append", default=[])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=HERE / "results.json")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(arguments, (arguments.folder or Path(scratch)).resolve())
    if not arguments.tuning:
        arguments.output.write_text(json.dumps(result, indent=2) + "\n")
    if arguments.json:
        print(json.dumps(result))
        return
    shares = ("champion", "from_scratch", "cost_ratio")
    rows = [
        [week["event"], week["outcome"], *("" if week[key] is None else f"{week[key]:.1%}" for key in shares)]
        for week in result["weeks"]
    ]
    print_table(["week", "outcome", "champion", "from scratch", "cost ratio"], rows)


if __name__ == "__main__":
    main()

"""A workspace in which `builtin:tiny` gets a file of tickets each week, and learns it in seconds."""

import csv
import json
import random

from inprocess import InProcess

MARKS = {"pay": "$$$", "ship": ">>>", "fix": "###", "law": "@@@"}
THREE = ("pay", "ship", "fix")
PARAMS = {
    "model": {"name": "builtin:tiny", "start_from": "champion"},
    "compute": {"threads": 1},
    "data": {"train": "tickets", "holdout_share": 0.2, "validation_share": 0.05, "solutions_checked": 0},
    "rewards": {"workers": 1},
    "sft": {"learning_rate": 5e-3, "warmup_steps": 5, "batch_size": 16, "epochs": 6},
    "rl": "off",
    "evaluation": {"max_new_tokens": 8},
}


def tickets(count, teams=THREE, seed=0):
    rng = random.Random(seed)
    return [
        {
            "id": f"{seed}-{n}",
            "subject": "".join(rng.choices("abcdefghijklmnop", k=6)),
            "body": MARKS[team],
            "team": team,
        }
        for n, team in enumerate(rng.choices(teams, k=count))
    ]


def add(shell, rows, *options, name="tickets"):
    path = shell.root.parent / "export.csv"
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    return shell("nudgeflow", "data", "add", name, path, *options)


def workspace(root):
    shell = InProcess.init(root, "classify")
    (root / "params.yaml").write_text(json.dumps(PARAMS))
    return shell


def registry_of(shell):
    from nudgeflow.tracking.registry import Registry
    from nudgeflow.workspace.repository import Workspace

    with shell.inside():
        return Registry(Workspace(shell.root), "nudgeflow")


def result_of(run, stage):
    return next(each["result"] for each in run["stages"] if each["name"] == stage)

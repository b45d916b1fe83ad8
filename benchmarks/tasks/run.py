"""Gives public files to `init --data` and `run`, touches no setting, and scores the result on the published test file.

python -m benchmarks.tasks DATA [--only TASK] [--folder FOLDER] [--json]
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from benchmarks.commands import nudgeflow
from nudgeflow.evaluation.intervals import wilson_interval

FIGURES = ("score", "interval", "problems", "macro_f1", "calibration_error", "truncated", "parts")


class Task(NamedTuple):
    train: str
    test: str | None = None
    rows: int | None = None  # the first so many
    rows_a_class: int | None = None  # drawn at random


TASKS = {
    "banking77": Task("banking77/train.csv", "banking77/test.csv"),
    "banking77-10": Task("banking77/train.csv", "banking77/test.csv", rows_a_class=10),
    "restaurants8k": Task("restaurants8k/train.jsonl", "restaurants8k/test.jsonl"),
    "alpaca": Task("instruction/alpaca_en_demo.json", rows=500),
    "gsm8k": Task("gsm8k/train.jsonl", rows=500),
}


def training_file(task: Task, data: Path, folder: Path) -> Path:
    whole, part = data / task.train, folder / Path(task.train).name
    if task.rows_a_class:
        pd.read_csv(whole).groupby("category").sample(task.rows_a_class, random_state=0).to_csv(part, index=False)
    elif task.rows and whole.suffix == ".json":
        part.write_text(json.dumps(json.loads(whole.read_bytes())[: task.rows]))
    elif task.rows:
        part.write_bytes(b"".join(whole.read_bytes().splitlines(keepends=True)[: task.rows]))
    else:
        return whole
    return part


def train(file: Path, workspace: Path) -> dict[str, Any]:
    started = time.monotonic()
    if not (workspace / "params.yaml").exists():
        nudgeflow(workspace.parent, "init", workspace, "--data", file)
    run = json.loads(nudgeflow(workspace, "run", "--json"))
    return {"minutes": (time.monotonic() - started) / 60, "gate": run["gate"]}


def on_test(workspace: Path, file: Path) -> dict[str, Any]:
    """An answer counts only if all of it is right."""
    nudgeflow(workspace, "data", "add", "test", file)
    options = ["--on=test", "--json", "--set=data.benchmarks=[test]", "--set=evaluation.pass_mark=1"]
    figures = json.loads(nudgeflow(workspace, "evaluate", "champion", *options))["sets"]["test"]["champion"]
    return {key: figures[key] for key in FIGURES if key in figures}


def tf_idf(train_file: Path, test_file: Path) -> dict[str, Any]:
    """It learns from every row. Its best setting on the test file counts, which flatters it."""
    train_rows, test_rows = pd.read_csv(train_file), pd.read_csv(test_file)
    scores = []
    for inverse_penalty in (5, 20, 100):
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        model = make_pipeline(characters, LogisticRegression(C=inverse_penalty, max_iter=1000))
        scores.append(model.fit(*train_rows.T.values).score(*test_rows.T.values))
    return {"score": max(scores), "interval": wilson_interval(max(scores), len(test_rows)), "problems": len(test_rows)}


def measure(task: Task, data: Path, folder: Path) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    file, workspace = training_file(task, data, folder), folder / "workspace"
    result = {"run": train(file, workspace)}
    if task.test:
        result["champion"] = on_test(workspace, data / task.test)
    if task.test and file.suffix == ".csv":
        result["tf-idf"] = tf_idf(file, data / task.test)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", choices=list(TASKS))
    parser.add_argument("--folder", type=Path, default=Path("build/tasks"), help="where the workspaces are kept")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    names = [arguments.only] if arguments.only else TASKS
    results = {name: measure(TASKS[name], arguments.data, arguments.folder.resolve() / name) for name in names}
    print(json.dumps(results, indent=None if arguments.json else 2))

"""Runs the recipes `classify` and `extract` on public data, and scores them on the published test files.

python -m benchmarks.tasks DATA [--only classify|extract] [--folder FOLDER] [--trained] [--json]

DATA holds banking77/{train,test}.csv and restaurants8k/{train,test}.jsonl.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from nudgeflow.evaluation.intervals import wilson_interval

FILES = {"classify": "banking77/{}.csv", "extract": "restaurants8k/{}.jsonl"}
WITH_TEST = "--set=data.benchmarks=[test]"
PROMPTED_PROBLEMS = 200  # its prompts are long, and its score needs no more digits
EXTRACTION = (
    "Extract the booking details from the message as one JSON object. The possible fields are people, date, time, "
    "first_name and last_name. Copy each value from the message, and leave out the fields that it does not give. "
    'The list after the message names the fields that were asked for. Example: {"people": "4", "time": "7pm"}'
)


def nudgeflow(folder: Path, *arguments: Any) -> str:
    command = [sys.executable, "-m", "nudgeflow", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def train(recipe: str, data: Path, workspace: Path) -> dict[str, Any]:
    if not (workspace / "params.yaml").exists():
        workspace.mkdir(parents=True)
        nudgeflow(workspace, "init", ".", "--recipe", recipe)
    started = time.monotonic()
    for name, split in (("examples", "train"), ("test", "test")):
        nudgeflow(workspace, "data", "add", name, data / FILES[recipe].format(split))
    # Naming the test file keeps its rows out of training. It is scored in full afterwards.
    run = json.loads(nudgeflow(workspace, "run", "--json", WITH_TEST, "--set=evaluation.max_problems={test: 40}"))
    return {"minutes": (time.monotonic() - started) / 60, "decision": run["gate"]["decision"]}


def on_test(workspace: Path, model: str, *settings: str) -> dict[str, Any]:
    options = [WITH_TEST, *(f"--set={setting}" for setting in settings)]
    figures = json.loads(nudgeflow(workspace, "evaluate", model, "--on=test", "--json", *options))["sets"]["test"][
        model
    ]
    return {key: figures[key] for key in ("score", "interval", "problems", "macro_f1", "parts") if key in figures}


def prompted_base(recipe: str, data: Path, workspace: Path) -> dict[str, Any]:
    """With its own chat template, the task in its system prompt, and its truncated answers graded."""
    instruction = EXTRACTION
    if recipe == "classify":
        labels = ", ".join(sorted(set(pd.read_csv(data / FILES[recipe].format("train")).iloc[:, 1])))
        instruction = f"Classify the customer's message. Reply with one of these labels and nothing else: {labels}"
    settings = ["model.chat_template=null", f"model.system_prompt={json.dumps(instruction)}"]
    return on_test(
        workspace, "base", *settings, "evaluation.truncated=grade", f"evaluation.max_problems={PROMPTED_PROBLEMS}"
    )


def tf_idf(data: Path) -> dict[str, Any]:
    train_rows, test_rows = (pd.read_csv(data / FILES["classify"].format(split)) for split in ("train", "test"))
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    models = {
        "tf-idf, defaults": make_pipeline(TfidfVectorizer(), LogisticRegression()),
        "tf-idf, characters": make_pipeline(characters, LogisticRegression(C=20, max_iter=1000)),
    }
    scores = {name: each.fit(*train_rows.T.values).score(*test_rows.T.values) for name, each in models.items()}
    rows = len(test_rows)
    return {
        name: {"score": score, "interval": wilson_interval(score, rows), "problems": rows}
        for name, score in scores.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", choices=list(FILES))
    parser.add_argument("--folder", type=Path, default=Path("build/tasks"), help="where the workspaces are")
    parser.add_argument("--trained", action="store_true", help="score the champions that the workspaces have")
    parser.add_argument("--json", action="store_true")
    arguments, results = parser.parse_args(), {}
    for recipe in [arguments.only] if arguments.only else FILES:
        workspace = arguments.folder / recipe
        results[recipe] = {} if arguments.trained else {"run": train(recipe, arguments.data, workspace)}
        results[recipe]["champion"] = on_test(workspace, "champion")
        results[recipe]["prompted base"] = prompted_base(recipe, arguments.data, workspace)
        results[recipe] |= tf_idf(arguments.data) if recipe == "classify" else {}
    print(json.dumps(results, indent=None if arguments.json else 2))

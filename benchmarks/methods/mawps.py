"""On real data, through the flow: a tuned SmolLM2-360M teaches SmolLM2-135M from questions and bare answers.

python -m benchmarks.methods.mawps [DATA] [--folder FOLDER]
"""

import argparse
import itertools
import json
import random
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.commands import nudgeflow
from benchmarks.workloads import DATA, problems_of
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.training import Phase, SftSettings
from nudgeflow.pipeline.store import MANIFEST
from nudgeflow.pipeline.tuning import CPU_MODEL
from nudgeflow.problem import read_problems
from nudgeflow.rewards.graders import open_grader
from nudgeflow.system.files import read_json, read_json_lines, write_json, write_json_lines
from nudgeflow.training import Job, train_sft
from nudgeflow.training.rl import RlTrainer

TEACHER = ModelSettings(name="HuggingFaceTB/SmolLM2-360M-Instruct")
TEACHER_SFT = SftSettings(learning_rate=1e-4, epochs=2, warmup_steps=10)
SCHEDULE = ("sft.epochs=2", "rl={learning_rate: 1.0e-5}")
SHARED = ("model.start_from=base", "sft.warmup_steps=7", "sft.validate_every=38")
# Its answers start out long. With this limit it learns to shorten them, and takes more steps in its time.
GRPO = Phase(method="grpo", steps=10**6, learning_rate=1e-5, max_new_tokens=128)


def prepare(data: Path, folder: Path) -> None:
    """The teacher learns one half's solutions. The workspace gets the other half, without them."""
    tested = {row["question"] for row in read_json_lines(data / "mawps/test.jsonl")}
    rows = list({row.text: row for row in problems_of(data, "mawps") if row.text not in tested}.values())
    random.Random(0).shuffle(rows)
    if not (folder / "teacher").exists():
        train_sft(Job(model=TEACHER, output=folder / "draft"), TEACHER_SFT, rows[::2])
        (folder / "draft").rename(folder / "teacher")
    if not (folder / "workspace").exists():
        questions = [{"question": row.text, "answer": row.answer} for row in rows[1::2]]
        write_json_lines(folder / "questions.jsonl", questions)
        nudgeflow(folder, "init", "workspace", "--data", "questions.jsonl", "--teacher", folder / "teacher/model")
        nudgeflow(folder / "workspace", "data", "add", "test", data / "mawps/test.jsonl")


def run(folder: Path, name: str, *overrides: str) -> dict[str, Any]:
    if not (path := folder / f"{name}.json").exists():
        settings = [f"--set={each}" for each in (*SHARED, *overrides)]
        write_json(path, json.loads(nudgeflow(folder / "workspace", "run", "--json", *settings)))
    return dict(read_json(path))


def training_seconds(folder: Path, summary: dict[str, Any]) -> dict[str, float]:
    """Of each stage when it ran. The teacher's answers and the validations count, but not the teacher's training."""
    names = [each["name"] for each in summary["stages"] if each["name"].partition(":")[0] in ("distil", "sft", "rl")]
    return {name: round(read_json(stage_folder(folder, summary, name) / MANIFEST)["seconds"]) for name in names}


def stage_folder(folder: Path, summary: dict[str, Any], name: str) -> Path:
    return next(folder / "workspace" / each["path"] for each in summary["stages"] if each["name"] == name)


def grpo_alone(folder: Path, prepared: Path, seconds: float) -> Path:
    """From the base model, on the same rows. It spends none of its time on validation."""
    if not (output := folder / "grpo").exists():
        job, steps = Job(model=ModelSettings(name=CPU_MODEL), output=output), itertools.count()
        with ExitStack() as resources:
            grader = resources.enter_context(open_grader(RewardSettings()))
            trainer = RlTrainer(job, GRPO, list(read_problems(prepared / "train.jsonl")), grader, resources)
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                print("GRPO's reward:", trainer.step(next(steps))["reward"], file=sys.stderr, flush=True)
            trainer.policy.save(output)
    return output


def measure(folder: Path) -> dict[str, Any]:
    whole = run(folder, "schedule", *SCHEDULE)
    longer = run(folder, "longer-sft", "sft.patience=null")
    on_validation = {
        stage_folder(folder, each, "sft") / "model": each["evaluation"]["validation"]["models"]["sft"]["score"]
        for each in (whole, longer)
    }
    seconds = training_seconds(folder, whole)
    models = {
        "schedule": stage_folder(folder, whole, "export"),
        "distil": max(on_validation, key=on_validation.__getitem__),
        "grpo": grpo_alone(folder, stage_folder(folder, whole, "prepare"), sum(seconds.values())),
        "teacher": folder / "teacher/model",
    }
    overrides = ("data.benchmarks=[test]", "evaluation.max_new_tokens=160", "distil=null")
    options = ["--on=test", "--json", *(f"--set={each}" for each in overrides)]
    scored = json.loads(nudgeflow(folder / "workspace", "evaluate", *models.values(), *options))["sets"]["test"]
    return {
        "test": dict(zip(models, scored.values(), strict=True)),
        "validation": {name: each["score"] for name, each in whole["evaluation"]["validation"]["models"].items()},
        "longer_sft_on_validation": list(on_validation.values())[-1],
        "shipped": whole["shipped"],
        "seconds": seconds,
        "longer_sft_seconds": training_seconds(folder, longer),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", default=DATA)
    parser.add_argument("--folder", type=Path, default=Path("build/mawps"), help="where the models are kept")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    prepare(given.data.resolve(), given.folder.resolve())
    write_json(Path(__file__).with_name("mawps.json"), results := measure(given.folder.resolve()))
    print(json.dumps(results, indent=2))

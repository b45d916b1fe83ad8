"""The arms. Each trains for the same CPU time, and keeps the weights that did best on validation."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.payoff.tasks import Splits
from nudgeflow.config.training import Phase, SftSettings
from nudgeflow.explore.stream import Stream
from nudgeflow.problem import Problem
from nudgeflow.training import Job, PhaseInputs, train_sft
from nudgeflow.training.job import MODEL_FOLDER
from nudgeflow.training.rl import RlTrainer
from nudgeflow.training.sft import SftTrainer
from nudgeflow.training.validation import Schedule, Validation, open_collector

SUPERVISED = ("sft", "sft-on-answers", "rft")
PHASES: dict[str, dict[str, Any]] = {
    "rft": {"method": "rft"},
    "grpo": {"method": "grpo"},
    "nfpo": {"method": "nfpo"},
    # Runs this short cannot train a critic, so prefixes are cut at random.
    "replay": {
        "method": "rrl-random",
        "advantage": "group",
        "explore": {"probability": 0.3, "revisit": True, "ramp_steps": 1, "warmup_steps": 0},
    },
}
ENDLESS = 10**6


def cpu_seconds() -> float:
    """With graders' and tools' processes, whether they live or have ended."""
    total, own = 0.0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def converge(splits: Splits, rate: float, job: Job) -> dict[str, Any]:
    """SFT on the solutions, for however long validation takes to stop rising."""
    batch, started = splits.settings.sft.batch_size, cpu_seconds()
    settings = SftSettings(
        learning_rate=rate,
        warmup_steps=splits.settings.sft.warmup_steps,
        decay="none",
        epochs=ENDLESS,
        batch_size=batch,
        validate_every=splits.settings.sft.validate_every,
        patience=splits.settings.sft.patience,
    )
    with splits.graded() as (inputs, _, task):
        validation = train_sft(job, settings, task.demonstrations(splits.solved), inputs=inputs)["validation"]
    return {"validation": validation["score"], "curve": validation["curve"], "cpu_seconds": cpu_seconds() - started}


def train_on(splits: Splits, arm: str, rate: float, job: Job, start: Path, marks: Sequence[float]) -> dict[str, Any]:
    """Goes on from the SFT model at `start`, and validates after each of these CPU times."""
    with splits.graded() as (inputs, grader, task), ExitStack() as resources:
        if arm in PHASES:
            shared = splits.settings.rl.model_dump(include=set(Phase.model_fields), exclude_unset=True)
            own = {"name": "contest", "learning_rate": rate, "steps": ENDLESS, "validate_every": ENDLESS}
            phase = Phase(**shared | PHASES[arm] | own | {"keep": "best", "warmup_steps": 2})
            problems = [*splits.solved, *splits.unsolved]
            trainer = RlTrainer(job, phase, problems, grader, resources, replace(inputs, start=start, reference=start))
            validation = trainer.validator(splits.validation)
        else:
            rows = task.demonstrations([*splits.solved, *splits.answers_as_targets])
            trainer, validation = _imitate(
                splits, rows, rate, replace(job, model=job.model_of(start)), inputs, resources
            )
        return _run_until(marks, trainer, validation, job.output)


def _imitate(
    splits: Splits, rows: Sequence[Problem], rate: float, job: Job, inputs: PhaseInputs, resources: ExitStack
) -> tuple[SftTrainer, Validation]:
    settings = SftSettings(learning_rate=rate, warmup_steps=2, decay="none", batch_size=splits.settings.sft.batch_size)
    trainer = SftTrainer(job, settings, Stream(rows, job.seed), ENDLESS)
    collector = open_collector(job, trainer.policy, inputs.validation_env, resources)
    schedule = Schedule("sft", ENDLESS, ENDLESS, None, "best")
    return trainer, Validation(
        schedule, splits.validation, trainer.policy, collector, trainer.learner.weights, inputs.metric
    )


def _run_until(
    marks: Sequence[float], trainer: RlTrainer | SftTrainer, validation: Validation, output: Path
) -> dict[str, Any]:
    """Validation is off the clock."""
    spent, steps = 0.0, []
    for mark in marks:
        while spent < mark:
            started = cpu_seconds()
            steps.append(trainer.step(len(steps)))
            spent += (took := cpu_seconds() - started)
            validation.observe(len(steps), steps[-1] | {"seconds": took, "cpu_seconds": took})
        validation.validate(len(steps))
    kept = validation.conclude()
    trainer.policy.save(output / MODEL_FOLDER)
    names = {name for metrics in steps for name in metrics}
    means = {name: sum(each.get(name, 0) for each in steps) / len(steps) for name in sorted(names)}
    return {"validation": kept["score"], "curve": kept["curve"], "cpu_seconds": spent, "mean_metrics": means}

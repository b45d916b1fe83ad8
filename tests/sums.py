"""A task that `builtin:tiny` learns in seconds, for the training tests. It needs no grading library."""

import json
import os
import random
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

from seeds import seed

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.data.generator import write_sample_data
from nudgeflow.models import sharding
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.training import Job, PhaseInputs, train_rl

TINY = ModelSettings(name="builtin:tiny")
EXACT = ComputeSettings(precision="float32", threads=1, engine={"kind": "builtin"})


def sum_problems(folder, rows):
    write_sample_data(folder / "sums.jsonl", "sums", rows, seed=seed())
    records = map(json.loads, (folder / "sums.jsonl").read_text().splitlines())
    return [
        Problem(row["question"], row["question"], answer=row["answer"].split("#### ")[1], solution=row["answer"])
        for row in records
    ]


class LastLineGrader:
    def grade(self, problems, responses):
        right = [text.endswith(f"#### {problem.answer}") for problem, text in zip(problems, responses, strict=True)]
        return [Grade("correct" if each else "wrong", float(each)) for each in right]


class LetterGrader:
    """Rewards letters, which a random model can learn in a few steps. All is wrong, so a judge intervenes."""

    def grade(self, problems, responses):
        return [Grade("wrong", sum(map(str.isalpha, text)) / max(len(text), 1)) for text in responses]


class ShuffledGrader(LastLineGrader):
    """The same rewards, dealt to the wrong responses."""

    def __init__(self, number=0):
        self.rng = random.Random(seed(number))

    def grade(self, problems, responses):
        grades = super().grade(problems, responses)
        self.rng.shuffle(grades)
        return grades


class AlternatingGrader:
    """Every other response is right, so a group has advantages whatever was drawn. `but_first` leaves one without."""

    def __init__(self, but_first=False):
        self.but_first = but_first

    def grade(self, problems, responses):
        right = [row % 2 and not (self.but_first and each.id == problems[0].id) for row, each in enumerate(problems)]
        return [Grade.of("correct" if each else "wrong") for each in right]


def job(output, log=None, model=TINY, checkpoints=None, **compute):
    report = (lambda step, steps, metrics: None) if log is None else (lambda step, steps, metrics: log.append(metrics))
    settings = EXACT.model_copy(update=compute)
    return Job(model=model, output=output, compute=settings, seed=seed(), checkpoints=checkpoints, report=report)


def phase(method, steps=2, **settings):
    defaults = {"max_new_tokens": 28, "learning_rate": 2e-4, "prompts_per_step": 4, "group_size": 4}
    return Phase(method=method, steps=steps, **(defaults | settings))


def run_phase(job, phase, problems, sft, grader=None, validation=(), **more):
    inputs = PhaseInputs(start=sft, reference=sft, demonstrations=problems, validation=validation, **more)
    return train_rl(job, phase, problems, grader or LastLineGrader(), inputs)


def not_a_number(batch):
    return batch.logprobs_BT.sum() * float("nan")


def train_each(job, models, problems):
    sharding.LARGE = 1000
    one_step = phase("refkl", 1, max_new_tokens=8, updates_per_step=1, truncated="grade", guidance={"off_at": 1})
    for index, model in enumerate(models):
        own = replace(job, model=model, output=job.output / str(index))
        run_phase(own, one_step, problems, None, LetterGrader())
    return {}


@dataclass
class StuckGrader(LastLineGrader):
    """Once the file is there, its own rank alone is told to stop, and it never answers."""

    file: Path

    def grade(self, problems, responses):
        if self.file.exists():
            if os.environ.get("RANK", "0") == "0":
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        return super().grade(problems, responses)


def stuck_after(step, file, job, **inputs):
    def report(done, steps, metrics):
        if done == step:
            file.touch()

    return run_phase(replace(job, report=report), grader=StuckGrader(file), **inputs)

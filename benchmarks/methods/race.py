"""Trains one arm with the product's own trainers for a given CPU time, and scores it off the clock."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.methods.chains import COMPUTE, MAX_NEW_TOKENS, MODEL, LastLineGrader
from nudgeflow.config.training import Phase, SftSettings
from nudgeflow.explore.stream import Stream
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.sampling import Engine, Request, open_engine
from nudgeflow.training import Job, PhaseInputs
from nudgeflow.training.rl import RlTrainer
from nudgeflow.training.sft import SftTrainer

ENDLESS = 10**6  # steps
WARMUP_STEPS = 3
ASKED_AT_ONCE = 128
METRICS = ("cpu_seconds", "intervention_share", "mixed_accuracy", "interventions", "corrected_tokens", "reward")

Settings = dict[str, Any]


@dataclass(frozen=True)
class Task:
    start: Path
    teacher: Path
    train: Sequence[Problem]
    validation: Sequence[Problem]
    test: Sequence[Problem]


def greedy(engine: Engine, chat: Chat, rows: Sequence[Problem]) -> list[tuple[Problem, int, bool]]:
    """Each row with its answer as the solution, that answer's tokens, and whether it is right."""
    written = engine.generate([Request(prompt, MAX_NEW_TOKENS, 0) for prompt in chat.prompts_of(rows)], 0.0)
    texts = [chat.text(each.tokens) for each in written]
    graded = zip(rows, texts, written, LastLineGrader().grade(rows, texts), strict=True)
    return [(replace(row, solution=text), len(each.tokens), bool(grade.reward)) for row, text, each, grade in graded]


class CheckedAnswers(Stream):
    """The teacher writes them as they are needed, so its time is on the clock."""

    def __init__(self, rows: Sequence[Problem], seed: int, teacher: Engine, chat: Chat) -> None:
        super().__init__(rows, seed)
        self._teacher, self._chat, self._ready, self.tokens = teacher, chat, list[Problem](), 0

    def take(self, count: int) -> list[Problem]:
        while len(self._ready) < count:
            answers = greedy(self._teacher, self._chat, super().take(ASKED_AT_ONCE))
            self._ready += [row for row, _, is_right in answers if is_right]
            self.tokens += sum(tokens for _, tokens, _ in answers)
        return [self._ready.pop() for _ in range(count)]


def race(task: Task, settings: Settings, rate: float, seed: int, seconds: float, split: str) -> dict[str, Any]:
    job = Job(model=MODEL, output=Path(), compute=COMPUTE, seed=seed)
    chat, steps = Chat(MODEL), list[dict[str, float]]()
    with ExitStack() as resources:
        trainer = _trainer(task, job, settings | {"learning_rate": rate, "warmup_steps": WARMUP_STEPS}, chat, resources)
        end = time.process_time() + seconds
        while (began := time.process_time()) < end:
            steps.append(trainer.step(len(steps)) | {"cpu_seconds": time.process_time() - began})
        engine = resources.enter_context(closing(open_engine(MODEL, COMPUTE, chat.stop_ids)))
        engine.load_weights(trainer.policy)
        score = fmean(is_right for *_, is_right in greedy(engine, chat, getattr(task, split)))
    means = {name: fmean(each.get(name, 0) for each in steps) for name in METRICS if name in steps[0]}
    written = sum(each.get("corrected_tokens", 0) for each in steps) if "method" in settings else trainer.stream.tokens
    return {"score": score, "steps": len(steps), "teacher_tokens": written, "a_step": means}


def _trainer(task: Task, job: Job, settings: Settings, chat: Chat, resources: ExitStack) -> Any:
    if "method" not in settings:
        teacher = resources.enter_context(closing(open_engine(job.model_of(task.teacher), COMPUTE, chat.stop_ids)))
        stream, sft = CheckedAnswers(task.train, job.seed, teacher, chat), SftSettings(decay="none", **settings)
        return SftTrainer(replace(job, model=job.model_of(task.start)), sft, stream, ENDLESS)
    phase = Phase(steps=ENDLESS, max_new_tokens=MAX_NEW_TOKENS, teacher=str(task.teacher / "model"), **settings)
    return RlTrainer(job, phase, task.train, LastLineGrader(), resources, PhaseInputs(start=task.start))

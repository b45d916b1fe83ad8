"""Trains one arm with the product's own trainers for a given CPU time, and scores it off the clock."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import Phase, SftSettings
from nudgeflow.explore.stream import Stream
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling import Engine, Request, open_engine
from nudgeflow.training import Job, PhaseInputs, train_sft
from nudgeflow.training.rl import RlTrainer
from nudgeflow.training.sft import SftTrainer

COMPUTE = ComputeSettings(device="cpu", precision="float32", threads=1)
ENDLESS = 10**6  # steps
WARMUP_STEPS = 3
ASKED_AT_ONCE = 128
LAPS = 3  # a test run is scored after each third of its time
METRICS = (
    *("cpu_seconds", "reward", "intervention_share", "mixed_accuracy", "replay_accuracy", "explained_variance"),
    *("switch_frequency", "ratio_switch_frequency", "masked_share", "clipped_share", "capped_share"),
    *("approx_kl", "grad_norm", "update_norm"),
)

Settings = dict[str, Any]


def pretrained(output: Path, start: str, settings: SftSettings, rows: Callable[[], list[Problem]]) -> Path:
    """Trained when it is first asked for."""
    if not output.exists():
        draft = output.with_suffix(".draft")
        train_sft(Job(model=ModelSettings(name=start), output=draft, compute=COMPUTE), settings, rows())
        draft.rename(output)
    return output


@dataclass(frozen=True)
class Task:
    model: ModelSettings
    start: Path
    train: Sequence[Problem]
    validation: Sequence[Problem]
    test: Sequence[Problem]
    is_right: Callable[[Problem, str], bool]
    max_new_tokens: int
    scoring_temperature: float = 0.0
    teacher: Path | None = None

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        pairs = zip(problems, responses, strict=True)
        return [Grade.of("correct" if self.is_right(row, text) else "wrong") for row, text in pairs]

    def answer(self, engine: Engine, rows: Sequence[Problem]) -> list[tuple[Problem, int, bool]]:
        """Each row with its answer as the solution, that answer's tokens, and whether it is right."""
        chat = Chat(self.model)
        requests = [Request(prompt, self.max_new_tokens, seed) for seed, prompt in enumerate(chat.prompts_of(rows))]
        written = engine.generate(requests, self.scoring_temperature)
        answers = zip(rows, (chat.text(each.tokens) for each in written), written, strict=True)
        return [
            (replace(row, solution=text), len(each.tokens), each.finished and self.is_right(row, text))
            for row, text, each in answers
        ]

    def score(self, engine: Engine, split: str) -> float:
        return fmean(is_right for *_, is_right in self.answer(engine, getattr(self, split)))


class CheckedAnswers(Stream):
    """The teacher writes them as they are needed, on the clock. Once its budget is spent, they are repeated."""

    def __init__(self, task: Task, seed: int, teacher: Engine, budget_tokens: float) -> None:
        super().__init__(task.train, seed)
        self._task, self._teacher, self._budget, self._rng = task, teacher, budget_tokens, random.Random(seed)
        self._kept, self._ready, self.tokens = list[Problem](), list[Problem](), 0

    def take(self, count: int) -> list[Problem]:
        while len(self._ready) < count:
            self._ready += self._ask() if self.tokens < self._budget else self._rng.sample(self._kept, len(self._kept))
        return [self._ready.pop() for _ in range(count)]

    def _ask(self) -> list[Problem]:
        fresh = []
        for row, tokens, is_right in self._task.answer(self._teacher, super().take(ASKED_AT_ONCE)):
            if self.tokens < self._budget:
                self.tokens += tokens
                fresh += [row] * is_right
        self._kept += fresh
        return fresh


def race(task: Task, settings: Settings, seed: int, seconds: float, split: str) -> dict[str, Any]:
    """Settings with no `method` stand for SFT on the teacher's checked answers."""
    job = Job(model=task.model, output=Path(), compute=COMPUTE, seed=seed)
    steps, scores, spent, laps = list[dict[str, float]](), [], 0.0, LAPS if split == "test" else 1
    with ExitStack() as resources:
        trainer, engine = _trainer(task, job, settings, resources), _engine(task.model, resources)
        for lap in range(1, laps + 1):
            while spent < seconds * lap / laps:
                began = time.process_time()
                steps.append(trainer.step(len(steps)) | {"cpu_seconds": time.process_time() - began})
                spent += steps[-1]["cpu_seconds"]
            engine.load_weights(trainer.policy)
            scores.append(task.score(engine, split))
    series = {name: values for name in METRICS if (values := [each[name] for each in steps if name in each])}
    written = sum(each.get("corrected_tokens", 0) for each in steps) if "method" in settings else trainer.stream.tokens
    spreads = {f"{name}_spread": pstdev(series[name]) for name in ("grad_norm", "update_norm") if name in series}
    means = {name: fmean(values) for name, values in series.items()}
    return {"scores": scores, "steps": len(steps), "teacher_tokens": written, **means, **spreads}


def score_at_start(task: Task) -> float:
    with ExitStack() as resources:
        return task.score(_engine(ModelSettings(name=str(task.start / "model")), resources), "test")


def _engine(model: ModelSettings, resources: ExitStack) -> Engine:
    return resources.enter_context(closing(open_engine(model, COMPUTE, Chat(model).stop_ids)))


def _trainer(task: Task, job: Job, settings: Settings, resources: ExitStack) -> Any:
    settings = settings | {"warmup_steps": WARMUP_STEPS}
    if "method" not in settings:
        teacher, budget = _engine(job.model_of(task.teacher), resources), settings.pop("budget_tokens", float("inf"))
        stream, sft = CheckedAnswers(task, job.seed, teacher, budget), SftSettings(decay="none", **settings)
        return SftTrainer(replace(job, model=job.model_of(task.start)), sft, stream, ENDLESS)
    teacher_name = str(task.teacher / "model") if task.teacher else None
    phase = Phase(steps=ENDLESS, max_new_tokens=task.max_new_tokens, teacher=teacher_name, **settings)
    return RlTrainer(job, phase, task.train, task, resources, PhaseInputs(start=task.start))

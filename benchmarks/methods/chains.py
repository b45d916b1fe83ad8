"""A task made for the purpose: chains of additions, and small models that are confidently wrong on some operations."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.training import Job, train_sft

MODEL = ModelSettings(name="builtin:small")
COMPUTE = ComputeSettings(device="cpu", precision="float32", threads=1)
VALUES, LENGTH = 50, 12
MAX_NEW_TOKENS = 3 * LENGTH + 6  # a line is three tokens
CHANGES = [change for change in range(-20, 21) if change]
Mistakes = Mapping[int, int]  # by how much each of some operations is off


def mistakes(changes: Sequence[int]) -> Mistakes:
    return {change: random.Random(change).choice([-3, -2, 2, 3]) for change in changes}


_SHUFFLED = random.Random(0).sample(CHANGES, len(CHANGES))
OF_THE_POLICY, OF_THE_WRONG_TEACHER = mistakes(_SHUFFLED[:12]), mistakes(_SHUFFLED[12:16])


def chain(rng: random.Random, length: int, wrong: Mistakes) -> Problem:
    """As `17+5-9`, with the lines `17+5=22` and `22-9=13`, and then `#### 13`."""
    value = rng.randrange(VALUES)
    prompt, solution = str(value), ""
    for _ in range(length):
        change = rng.choice([each for each in CHANGES if 0 <= value + each < VALUES])
        result = value + change + (wrong.get(change, 0) if rng.random() < 0.95 else 0)
        result = result if 0 <= result < VALUES else value + change
        prompt, solution, value = f"{prompt}{change:+d}", f"{solution}{value}{change:+d}={result}\n", result
    return Problem(prompt, prompt, answer=str(value), solution=f"{solution}#### {value}")


def questions(count: int, seed: int) -> list[Problem]:
    rng = random.Random(seed)
    return [Problem(row.id, row.prompt, answer=row.answer) for row in (chain(rng, LENGTH, {}) for _ in range(count))]


class LastLineGrader:
    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        pairs = zip(problems, responses, strict=True)
        return [Grade.of("correct" if text.endswith(f"#### {row.answer}") else "wrong") for row, text in pairs]


@dataclass(frozen=True)
class Models:
    """Each is trained when it is first asked for, and kept in the folder."""

    folder: Path

    def teacher(self) -> Path:
        return self._trained("teacher", None, 3000, 1e-3, {})

    def policy(self) -> Path:
        return self._trained("policy", self.teacher(), 400, 5e-4, OF_THE_POLICY)

    def wrong_teacher(self) -> Path:
        return self._trained("wrong-teacher", self.teacher(), 400, 5e-4, OF_THE_WRONG_TEACHER)

    def _trained(self, name: str, start: Path | None, steps: int, rate: float, wrong: Mistakes) -> Path:
        if not (output := self.folder / name).exists():
            rng, settings = random.Random(name), SftSettings(learning_rate=rate, warmup_steps=30, batch_size=16)
            rows = [chain(rng, rng.randint(1, LENGTH), wrong) for _ in range(steps * settings.batch_size)]
            model = ModelSettings(name=str(start / "model")) if start else MODEL
            train_sft(Job(model=model, output=self.folder / "draft", compute=COMPUTE), settings, rows)
            (self.folder / "draft").rename(output)
        return output

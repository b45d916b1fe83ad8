"""A task made for the purpose: chains of additions, and small models that are confidently wrong on some operations."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.methods.race import Task, pretrained
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.problem import Problem

MODEL = ModelSettings(name="builtin:small")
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


def ends_rightly(row: Problem, text: str) -> bool:
    return text.endswith(f"#### {row.answer}")


def _trained(output: Path, start: str, steps: int, rate: float, wrong: Mistakes) -> Path:
    rng, settings = random.Random(output.name), SftSettings(learning_rate=rate, warmup_steps=30, batch_size=16)
    count = steps * settings.batch_size
    return pretrained(
        output, start, settings, lambda: [chain(rng, rng.randint(1, LENGTH), wrong) for _ in range(count)]
    )


def chains(folder: Path, wrong_teacher: bool = False) -> Task:
    teacher = _trained(folder / "chains/teacher", MODEL.name, 3000, 1e-3, {})
    policy = _trained(folder / "chains/policy", str(teacher / "model"), 400, 5e-4, OF_THE_POLICY)
    if wrong_teacher:
        teacher = _trained(folder / "chains/wrong-teacher", str(teacher / "model"), 400, 5e-4, OF_THE_WRONG_TEACHER)
    rows = questions(20_000, 2), questions(300, 4), questions(500, 3)
    return Task(MODEL, policy, *rows, ends_rightly, MAX_NEW_TOKENS, teacher=teacher)

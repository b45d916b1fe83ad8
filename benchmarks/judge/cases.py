"""Responses whose first mistake is known, because a program planted it, and responses that have none."""

import json
import operator
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nudgeflow.data.inference import read_rows
from nudgeflow.explore.judges import Case
from nudgeflow.explore.steps import working_lines
from nudgeflow.problem import Problem

STEP = re.compile(r"(\d+) ([-+*/]) (\d+) = (\d+)")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
FAULTS = ("result", "operation", "operand")


class Step(NamedTuple):
    left: int
    sign: str
    right: int
    result: int

    @classmethod
    def computed(cls, left: int, sign: str, right: int) -> "Step":
        return cls(left, sign, right, OPERATIONS[sign](left, right or int(sign == "/")))

    def __str__(self) -> str:
        return f"{self.left} {self.sign} {self.right} = {self.result}\n"


class Labelled(NamedTuple):
    case: Case
    first_mistake: int | None
    kind: str


def worked_problems(path: Path, rng: random.Random) -> list[tuple[Problem, list[Step]]]:
    """Those whose solutions have steps such as `8 - 2 = 6`, shuffled."""
    found = []
    for problem in {row.problem.id: row.problem for row in read_rows(path) if row.problem}.values():
        matches = [STEP.fullmatch(line) for line in working_lines(problem.solution or "")]
        if matches and all(matches):
            found.append((problem, [Step(int(each[1]), each[2], int(each[3]), int(each[4])) for each in matches]))
    return rng.sample(found, len(found))


def planted(path: Path, finished: bool) -> Iterator[Labelled]:
    """A finished response carries its mistake through to the answer. An unfinished one ends with it."""
    rng = random.Random(0)
    for index, (problem, steps) in enumerate(worked_problems(path, rng)):
        place, kind = rng.randrange(len(steps)), FAULTS[index % len(FAULTS)]
        spoilt = [*steps[:place], _spoil(steps[place], kind, problem, rng)]
        for step in steps[place + 1 :]:
            changed = {old.result: new.result for old, new in zip(steps, spoilt, strict=False)}
            spoilt.append(
                Step.computed(changed.get(step.left, step.left), step.sign, changed.get(step.right, step.right))
            )
        if spoilt[-1].result != steps[-1].result:
            yield Labelled(_case(problem, spoilt if finished else spoilt[: place + 1], finished), place, kind)


def correct(path: Path, finished: bool) -> Iterator[Labelled]:
    """The solution, by another route where there is one. An unfinished response stops at a random step."""
    rng = random.Random(1)
    for problem, steps in worked_problems(path, rng):
        other = _reroute(steps)
        shown = other if finished else other[: rng.randint(1, len(other))]
        yield Labelled(_case(problem, shown, finished), None, "same route" if other == steps else "other route")


def published(path: Path, skip: int) -> Iterator[Labelled]:
    """GSM8K's model solutions that reach the right answer, by their publisher's labels, stopped at a random line."""
    rng = random.Random(2)
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()[skip:]):
        solution = re.sub("<<.*?>>", "", row["ground_truth"])
        problem = Problem(row["question"], row["question"], answer=solution.rpartition("A: ")[2], solution=solution)
        for sample in (each for each in row.values() if isinstance(each, dict) and each["is_correct"]):
            if lines := re.sub("<<.*?>>", "", sample["solution"]).rpartition("A: ")[0].splitlines(keepends=True):
                yield Labelled(Case(problem, tuple(lines[: rng.randint(1, len(lines))]), 0, False), None, "prose")


def _case(problem: Problem, steps: list[Step], finished: bool) -> Case:
    return Case(problem, (*map(str, steps), *[f"#### {steps[-1].result}"] * finished), 0, finished)


def _spoil(step: Step, kind: str, problem: Problem, rng: random.Random) -> Step:
    if kind == "result":
        return step._replace(result=step.result + rng.randint(1, 9))
    if kind == "operation":
        return Step.computed(step.left, "*" if step.sign == "+" else "+", step.right)
    others = sorted({*map(int, re.findall(r"\d+", problem.text))} - {step.left, step.right})
    return Step.computed(step.left, step.sign, rng.choice(others or [step.right + 1]))


def _reroute(steps: list[Step]) -> list[Step]:
    """`a - b - c` as `a - (b + c)`, `a + b + c` as `a + (b + c)`, and otherwise with operands swapped."""
    first, second, *rest = [*steps, None]
    if second and second.left == first.result and first.sign == second.sign:
        inner = Step.computed(first.right, "+" if first.sign in "+-" else "*", second.right)
        return [inner, Step(first.left, first.sign, inner.result, second.result), *rest[:-1]]
    return [step._replace(left=step.right, right=step.left) if step.sign in "+*" else step for step in steps]

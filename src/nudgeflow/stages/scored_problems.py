"""Which problems of a split or benchmark are scored, the same for `evaluate` and for `score`."""

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.files import digest_value
from nudgeflow.problem import Problem
from nudgeflow.stages.context import Context


def scored_problems(context: Context, set_name: str) -> list[Problem]:
    rows = context.problems(set_name if set_name in SPLITS else f"benchmarks/{set_name}")
    distinct = {problem.id: problem for problem in rows}  # a repeat is no further evidence
    if repeats := len(rows) - len(distinct):
        context.notes.append(f"{set_name} repeats a problem in {repeats} of its rows. Each problem is scored once.")
    # An order that depends on neither the file's order nor the hash that chose the split.
    problems = sorted(distinct.values(), key=lambda problem: digest_value(problem.id))
    return problems[: context.settings.evaluation.cap(set_name)]

"""Which problems of a split or benchmark are scored, the same for `evaluate` and for `score`."""

from collections.abc import Iterable

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.data.questions import question_id
from nudgeflow.pipeline.context import Context
from nudgeflow.problem import Problem
from nudgeflow.system.files import digest_value


def scored_problems(context: Context, set_name: str) -> list[Problem]:
    rows = context.evaluation_set(set_name)
    distinct = {problem.id: problem for problem in rows}  # a repeat is no further evidence
    if set_name in SPLITS:  # nor is a question under another system prompt, as it is questions that are split
        distinct = {each.id: each for each in _one_for_each_question(distinct.values())}
    if repeats := len(rows) - len(distinct):
        context.notes.append(f"{set_name} repeats a problem in {repeats} of its rows. Each problem is scored once.")
    # An order that depends on neither the file's order nor the hash that chose the split.
    problems = sorted(distinct.values(), key=lambda problem: digest_value(problem.id))
    return problems[: context.settings.evaluation.cap(set_name)]


def _one_for_each_question(problems: Iterable[Problem]) -> Iterable[Problem]:
    """Rows whose golds differ ask different things."""
    ordered = sorted(problems, key=lambda problem: problem.id)
    return {(question_id(problem), problem.answer): problem for problem in ordered}.values()

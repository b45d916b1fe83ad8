"""Which problems of a split or benchmark are scored."""

from collections.abc import Iterable, Sequence

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.data.questions import question_id
from nudgeflow.problem import Problem
from nudgeflow.system.files import digest_value


def distinct_problems(rows: Sequence[Problem], set_name: str, cap: int | None) -> tuple[list[Problem], list[str]]:
    """At most `cap` of them, and a note if some were repeats."""
    distinct = {problem.id: problem for problem in rows}  # a repeat is no further evidence
    if set_name in SPLITS:  # nor is a question under another system prompt, as it is questions that are split
        distinct = {each.id: each for each in _one_for_each_question(distinct.values())}
    repeats = len(rows) - len(distinct)
    notes = [f"{set_name} repeats a problem in {repeats} of its rows. Each problem is scored once."] if repeats else []
    # An order that depends on neither the file's order nor the hash that chose the split.
    return sorted(distinct.values(), key=lambda problem: digest_value(problem.id))[:cap], notes


def _one_for_each_question(problems: Iterable[Problem]) -> Iterable[Problem]:
    """Rows whose golds differ ask different things."""
    ordered = sorted(problems, key=lambda problem: problem.id)
    return {(question_id(problem), problem.gold_text): problem for problem in ordered}.values()

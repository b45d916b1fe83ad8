"""Which problems of a split or benchmark are scored, and the constant answer that a model must beat on them."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.data.identity import question_id
from nudgeflow.problem import Problem
from nudgeflow.system.files import digest_value

HOLDOUT = "holdout"
# No dataset can have these names.
NEW_ROWS = "new rows"  # which came after the champion and the challengers were trained
EARLIER_ROWS = "earlier rows"  # which the champion was judged on, and the data no longer has
COMMONEST = "commonest"  # in place of a model: the commonest answer of the training rows, given to every problem

LEAST_SHARE = 0.01  # a rarer answer scores too little to be worth grading


def distinct_problems(rows: Sequence[Problem], set_name: str, cap: int | None) -> tuple[list[Problem], list[str]]:
    """At most `cap` of them, and a note if some were repeats."""
    distinct = {problem.id: problem for problem in rows}  # a repeat is no further evidence
    if set_name in SPLITS:  # nor is a question under another system prompt, as it is questions that are split
        distinct = {each.id: each for each in _one_for_each_question(distinct.values())}
    repeats = len(rows) - len(distinct)
    notes = [f"{set_name} repeats a problem in {repeats} of its rows. Each problem is scored once."] if repeats else []
    return in_fixed_order(distinct.values())[:cap], notes


def in_fixed_order(problems: Iterable[Problem]) -> list[Problem]:
    """An order that depends on neither the file's order nor the hash that chose the split."""
    return sorted(problems, key=lambda problem: digest_value(problem.id))


def unmet_rows(rows: Iterable[Problem], met: Set[str]) -> list[Problem]:
    """The rows that are new to a model which has seen the ids in `met`, as are their near-duplicates."""
    return [row for row in rows if row.id not in met and row.group not in met and met.isdisjoint(row.aliases)]


def _one_for_each_question(problems: Iterable[Problem]) -> Iterable[Problem]:
    """Rows whose golds differ ask different things."""
    ordered = sorted(problems, key=lambda problem: problem.id)
    return {(question_id(problem), problem.gold_text): problem for problem in ordered}.values()


def commonest_answer(rows: Sequence[Problem]) -> str | None:
    """The commonest gold of the training rows, written as a response."""
    golds = Counter(row.gold_text for row in rows if row.gold_text)
    if not golds:
        return None
    gold = min(golds, key=lambda each: (-golds[each], each))
    if golds[gold] < max(2, LEAST_SHARE * len(rows)):
        return None
    having = [row for row in rows if row.gold_text == gold]
    solutions = [row.solution for row in having if row.solution]  # these have the form that the grader reads
    return min(solutions, key=len, default=f"#### {gold}" if having[0].kind == "math" else gold)

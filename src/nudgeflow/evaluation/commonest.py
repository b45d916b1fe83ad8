"""What a model that has learnt nothing from its prompts would answer."""

from collections import Counter
from collections.abc import Sequence

from nudgeflow.problem import Problem

LEAST_SHARE = 0.01  # a rarer answer scores too little to be worth grading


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

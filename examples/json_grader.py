"""A grader of your own: partial credit for each field of a JSON object that matches the gold.

    nudgeflow grade rows.jsonl --grader examples.json_grader:grade

or, in params.yaml:

    rewards:
      graders: {invoices: "examples.json_grader:grade"}
"""

import json
from typing import Any

from nudgeflow.problem import Problem


def grade(problem: Problem, response: str) -> float | None:
    """A reward from 0 to 1, or None where the row has no usable gold, which counts as 0 for every model."""
    gold = _json_object(problem.gold_text)
    if not gold:
        return None
    given = _json_object(response)
    matching = sum(key in given and given[key] == value for key, value in gold.items())
    return matching / len(gold | given)  # invented fields cost as much as missing ones


def _json_object(text: str) -> dict[str, Any]:
    try:
        return json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):  # an exception would count towards rewards.max_error_rate
        return {}

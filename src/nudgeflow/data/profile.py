"""A few figures that describe a dataset, from which drift and differences are measured."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from nudgeflow.data.identity import plain_number
from nudgeflow.problem import Problem

QUANTILES = (0.1, 0.5, 0.9)
TRAITS = ("is_math", "is_code", "is_dialogue", "has_solution", "has_numeric_answer")


class Profile:
    def __init__(self) -> None:
        self.lengths: list[int] = []  # of the prompts, in characters
        self.traits: list[tuple[bool, ...]] = []
        self.labels = Counter[str]()

    def add(self, problem: Problem) -> None:
        answer = problem.gold_text
        numeric = answer.isdigit() or plain_number(answer) is not None
        kind = problem.kind
        self.lengths.append(len(problem.text))
        self.traits.append((kind == "math", kind == "code", kind == "dialogue", problem.has_target, numeric))
        if problem.choices and answer:
            self.labels[answer] += 1

    def summary(self) -> dict[str, Any]:
        rows, lengths, counts = len(self.lengths), sorted(self.lengths) or [0], Counter(self.traits)
        return {
            "rows": rows,
            "prompt_length": [lengths[round(quantile * (len(lengths) - 1))] for quantile in QUANTILES],
            "shares": {
                trait: sum(count for traits, count in counts.items() if traits[index]) / max(rows, 1)
                for index, trait in enumerate(TRAITS)
            },
            **({"labels": dict(sorted(self.labels.items()))} if self.labels else {}),
        }


def label_drift(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[tuple[str, float, float]]:
    """Each label with its share in two summaries, the largest move first. Empty unless both have labels."""
    before, after = old.get("labels"), new.get("labels")
    if not before or not after:
        return []
    rows_before, rows_after = sum(before.values()), sum(after.values())
    shares = [(name, before.get(name, 0) / rows_before, after.get(name, 0) / rows_after) for name in before | after]
    return sorted(shares, key=lambda each: (-abs(each[2] - each[1]), each[0]))

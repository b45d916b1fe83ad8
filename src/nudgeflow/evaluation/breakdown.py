"""Where a model is right and wrong: by class, by field, by column and by the length of the prompt."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from nudgeflow.data.records import column_name
from nudgeflow.evaluation.scores import Result, compare_models
from nudgeflow.problem import Problem
from nudgeflow.rewards.labels import label_key

MOST_CONFUSIONS = 10

Answered = Sequence[tuple[Problem, Result]]

LENGTH = "prompt length"  # no column has a space in its name
MISSING = "(none)"
MAX_VALUES = 12  # of a column that is chosen unasked


def break_down(problems: Mapping[str, Problem], results: Sequence[Result]) -> dict[str, Any]:
    """`problems` are by id. Gives `classes`, `macro_f1`, `confusions` and `parts`, as far as the task has them."""
    answered = [(problems[result["id"]], result) for result in results if result["score"] is not None]
    parts = _parts(answered)
    return _classes(answered) | ({"parts": parts} if parts else {})


def _classes(answered: Answered) -> dict[str, Any]:
    if not any("label" in result for _, result in answered):
        return {}
    pairs = Counter(_gold_and_given(answered))
    golds, given = Counter[str](), Counter[str | None]()
    for (gold, label), count in pairs.items():
        golds[gold] += count
        given[label] += count
    classes = {
        name: {
            "precision": pairs[name, name] / given[name] if given[name] else 0.0,
            "recall": pairs[name, name] / golds[name] if golds[name] else 0.0,
            "f1": 2 * pairs[name, name] / (golds[name] + given[name]),
            "problems": golds[name],
        }
        for name in sorted({*golds, *filter(None, given)})
    }
    confusions = [
        {"gold": gold, "given": label, "count": count} for (gold, label), count in pairs.most_common() if gold != label
    ]
    if not classes:
        return {}
    macro_f1 = fmean(each["f1"] for each in classes.values())
    return {"classes": classes, "macro_f1": macro_f1, "confusions": confusions[:MOST_CONFUSIONS]}


def _gold_and_given(answered: Answered) -> Iterator[tuple[str, str | None]]:
    """A class has one spelling throughout. None stands for an answer that names no class."""
    spellings: dict[str, str] = {}

    def spelled(label: str) -> str:
        return spellings.setdefault(label_key(label), label)

    for problem, result in answered:
        if not problem.lettered and problem.gold_text:  # option B of one question is not that of another
            yield spelled(problem.gold_text), spelled(result["label"]) if "label" in result else None


def _parts(answered: Answered) -> dict[str, dict[str, float]]:
    """An answer that its grader never saw, as when truncated, scores 0 on the parts that it would have had."""
    graded = [result["parts"] for _, result in answered if "parts" in result]
    scores: dict[str, list[float]] = {name: [] for parts in graded for name in parts}
    in_all = [name for name in scores if all(name in parts for parts in graded)]
    for problem, result in answered:
        fields = gold if isinstance(gold := problem.gold_value, dict) else {}
        missed = [name for name in scores if name in in_all or name in fields or name.partition("/")[2] in fields]
        for name, score in result.get("parts", dict.fromkeys(missed, 0.0)).items():
            scores[name].append(score)
    return {name: {"score": fmean(each), "problems": len(each)} for name, each in sorted(scores.items())}


def assign_slices(problems: Sequence[Problem], columns: Sequence[str] | None) -> dict[str, dict[str, str]]:
    """By problem id, its value in each of the columns that the set has, and its band of length."""
    rows = [{"dataset": problem.dataset, **problem.meta} for problem in problems]
    cells = {column: [row.get(column, MISSING) for row in rows] for column in sorted(set().union(*rows))}
    if columns is None:
        most = min(MAX_VALUES, len(problems) // 2)
        columns = [column for column, values in cells.items() if 1 < len(set(values)) <= most]
    chosen = {column: cells[column] for column in map(column_name, columns) if column in cells}
    chosen[LENGTH] = _quartiles([len(problem.text) for problem in problems])
    return {problem.id: {name: values[row] for name, values in chosen.items()} for row, problem in enumerate(problems)}


def compare_slices(results: Mapping[str, Sequence[Result]]) -> dict[str, dict[str, Any]]:
    """The models' figures for each value of each column. All models list the problems in the same order."""
    slices: dict[str, dict[str, Any]] = {}
    for column in results["final"][0]["slices"]:
        members = defaultdict(list)
        for row, result in enumerate(results["final"]):
            members[result["slices"][column]].append(row)
        slices[column] = {
            value: compare_models({name: [rows[row] for row in members[value]] for name, rows in results.items()})
            for value in sorted(members, key=_natural_order)
        }
    return slices


def _quartiles(lengths: list[int]) -> list[str]:
    """Each length's band. Equal lengths share one, so there may be fewer than four."""
    ordered = sorted(lengths)
    bands = {length: 4 * bisect_left(ordered, length) // len(ordered) for length in ordered}
    longest = {band: length for length, band in bands.items()}
    shortest = {band: length for length, band in reversed(bands.items())}
    return [f"{shortest[bands[length]]}-{longest[bands[length]]} characters" for length in lengths]


def _natural_order(value: str) -> list[str | int]:
    """Puts "Level 9" before "Level 10"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", value))]

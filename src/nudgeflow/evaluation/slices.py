"""Breaks a set's results down by its columns, and by the length of its prompts."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from nudgeflow.data.records import column_name
from nudgeflow.evaluation.scores import Result, compare_models
from nudgeflow.problem import Problem

LENGTH = "prompt length"  # no column has a space in its name
MISSING = "(none)"
MAX_VALUES = 12  # of a column that is chosen unasked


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

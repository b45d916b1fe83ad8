"""The command that grades the responses in a file."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from nudgeflow.cli.options import DETECT, Overrides, ReadingOptions
from nudgeflow.config.loading import apply_override, parse_settings, parse_yaml
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.settings import Settings
from nudgeflow.data.inference import Inference
from nudgeflow.data.rows import Dataset, Row
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader, grader_name
from nudgeflow.rewards.graders import open_grader

BATCH_ROWS = 256
NAME = "rows"  # of the dataset that a graded file makes up


def grade(
    file: Path,
    /,
    *,
    grader: str | None = None,
    overrides: Annotated[Overrides, Parameter(help="Such as rewards.seconds=10. May be repeated.")] = (),
    reading: ReadingOptions = DETECT,
) -> None:
    """Grade the `response` of each row of a file.

    A grader is exact, choice, labels, chrf, json, regex, sql, rubric, math, code,
    reward-model, package.module:function, or a weighted list in YAML.

    For example:
      nudgeflow grade answers.jsonl
      nudgeflow grade queries.csv --grader sql --set rewards.database=shop.sqlite
      nudgeflow grade programs.jsonl --set rewards.seconds=10

    Args:
        file: Problems in any known layout, each with a `response`.
        grader: By default, the golds decide.
    """
    counts: Counter[str] = Counter()
    settings = _grading_settings(grader, overrides)
    given, is_maths = reading.source(), settings.is_maths.get(NAME)
    given.columns.setdefault("unused", "response")
    source = Inference(is_maths=is_maths, shows_prompts=False).source([file], given)
    rows = Dataset([file], source, is_maths=is_maths).rows()
    with open_grader(settings.rewards) as opened:
        while batch := list(islice(rows, BATCH_ROWS)):
            if not counts:
                _check_columns(batch)
            for result in _grade_rows(batch, opened, settings.rewards):
                counts[result.verdict] += 1
                line = {"verdict": result.verdict, "reward": result.reward, "detail": result.detail}
                print(json.dumps(line | ({"parts": result.parts} if result.parts else {})))
            sys.stdout.flush()
    if not counts:
        raise InputError(f"{file} has no rows. Give it one problem a row, each with a `response`.")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()), file=sys.stderr)


def _grading_settings(grader: str | None, overrides: Sequence[str]) -> Settings:
    grader = parse_yaml(grader, "--grader") if grader and grader.startswith("[") else grader
    # Every row gets its line here, so failures are printed and stop nothing.
    rewards: dict[str, Any] = {"max_error_rate": 1, "graders": {NAME: grader} if grader else {}}
    params = {"data": {"train": NAME}, "rewards": rewards}
    for override in overrides:
        if "=" not in override or not override.startswith("rewards."):
            raise InputError(f"--set {override}: write rewards.KEY=VALUE. Grading reads no other settings.")
        apply_override(params, override)
    return parse_settings(params)


def _check_columns(rows: Sequence[Row]) -> None:
    first = rows[0]
    if first.fault and not any(row.layout for row in rows):
        raise InputError(f"{first.place}: {first.fault.reason}: {first.fault.detail}.")
    if not any("response" in row.record for row in rows):
        raise InputError(f"{first.place} has no `response`. Put the text to grade in a column of that name.")


def _grade_rows(rows: Sequence[Row], grader: Grader, settings: RewardSettings) -> list[Grade]:
    faults = [_fault(row, settings) for row in rows]
    usable = [
        (replace(row.problem, dataset=NAME), _response(row))
        for row, fault in zip(rows, faults, strict=True)
        if row.problem and not fault
    ]
    grades = iter(grader.grade([problem for problem, _ in usable], [response for _, response in usable]))
    return [Grade.of("unusable", fault) if fault else next(grades) for fault in faults]


def _fault(row: Row, settings: RewardSettings) -> str | None:
    if row.fault:
        return f"{row.place}: {row.fault.reason}: {row.fault.detail}"
    if row.problem and _lacks_gold(row, replace(row.problem, dataset=NAME), settings):
        return f"{row.place}: no gold: add an answer or tests, or --set rewards.reward_model.name=NAME"
    return None


def _lacks_gold(row: Row, problem: Problem, settings: RewardSettings) -> bool:
    """A row with nothing else has its `response` for a reference, which would earn full marks."""
    grader = grader_name(settings, problem)
    if "chrf" not in grader.split("+"):
        return grader == "reward-model" and not settings.reward_model
    response = _response(row)
    others = json.dumps([cell for name, cell in row.record.items() if name != "response"], default=str)
    stands_elsewhere = any(json.dumps(text) in others for text in (response, response.strip()))
    return problem.reference == response.strip() and not stands_elsewhere


def _response(row: Row) -> str:
    cell = row.record.get("response")
    last = cell[-1] if isinstance(cell, list) and cell else cell  # of a conversation
    is_json = row.problem is not None and isinstance(row.problem.answer, dict | list)
    if isinstance(last, dict) and "content" in last and ("role" in last or not is_json):
        cell = last["content"]
    if is_json and not isinstance(cell, str | None):
        return json.dumps(cell, default=str)
    if isinstance(cell, list | dict):
        raise InputError(f"{row.place}: `response` must be text. Give each response a row of its own.")
    return "" if cell is None else str(cell)

"""All that a report shows, as plain data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from nudgeflow.evaluation.scores import Result, scores_by_id
from nudgeflow.problem import Problem

CONFIDENT = 0.9

Curve = list[tuple[int, float]]  # steps and values
Rollout = dict[str, Any]  # a line of rollouts.jsonl


@dataclass(frozen=True)
class StageRecord:
    name: str
    cached: bool
    seconds: float
    totals: Mapping[str, Any]
    method: str = ""
    curves: Mapping[str, Curve] = field(default_factory=dict)
    rollouts: Sequence[Rollout] = ()


@dataclass(frozen=True)
class Change:
    problem: Problem
    before: Result
    after: Result


@dataclass(frozen=True)
class Changes:
    """The problems of one set on which the final model scores above, and below, the incumbent."""

    solved: list[Change]
    broken: list[Change]
    missed: list[Change] = field(default_factory=list)  # both get the same score, short of full marks


@dataclass(frozen=True)
class Evidence:
    lineage: Mapping[str, Any]
    gate: Mapping[str, Any]
    evaluation: Mapping[str, Any]
    changes: Mapping[str, Changes]
    stages: Sequence[StageRecord]
    notes: Sequence[str]
    choice: str = ""  # which stage was shipped and what RL added, if there was a choice
    breakdowns: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by set, then `final` or `incumbent`
    label_drift: Sequence[tuple[str, float, float]] = ()  # each label's share of the champion's data, and of this
    films: Mapping[str, Sequence[tuple[Result, Result]]] = field(default_factory=dict)  # by set: incumbent and final
    history: Sequence[Mapping[str, Any]] = ()  # the newest versions, each with its `score`, `status` and `gain`
    disputed: Sequence[tuple[Problem, Result]] = ()


def find_disputed(problems: Sequence[Problem], results: Sequence[Result]) -> list[tuple[Problem, Result]]:
    """The rows on which a model is sure of an answer that the gold calls wrong, the surest first."""
    sure = [
        (problem, result)
        for problem, result in zip(problems, results, strict=True)
        if result["score"] == 0 and problem.gold_text and result.get("confidence", 0) >= CONFIDENT
    ]
    return sorted(sure, key=lambda pair: -pair[1]["confidence"])


def find_changes(problems: Mapping[str, Problem], incumbent: Sequence[Result], final: Sequence[Result]) -> Changes:
    earlier, old_scores = {result["id"]: result for result in incumbent}, scores_by_id(incumbent)
    changes = Changes([], [])
    for result in final:
        old, new = old_scores.get(result["id"]), result["score"]
        if old is not None and new is not None and (old != new or new < 1):
            change = Change(problems[result["id"]], earlier[result["id"]], result)
            (changes.solved if new > old else changes.broken if new < old else changes.missed).append(change)
    return changes


def sample_groups(rollouts: Sequence[Rollout], most: int) -> list[list[Rollout]]:
    """Groups from evenly spaced steps, with the first and the last."""
    groups = [list(group) for _, group in groupby(rollouts, key=lambda each: each["policy_version"])]
    if len(groups) <= most:
        return groups
    return [groups[round(index * (len(groups) - 1) / (most - 1))] for index in range(most)]


def distinct(group: Sequence[Rollout]) -> list[tuple[Rollout, int]]:
    """Each different rollout and how often it occurs. Those that had help come first."""
    by_text = {repr(rollout["segments"]): rollout for rollout in group}
    counts = Counter(repr(rollout["segments"]) for rollout in group)
    return sorted(((by_text[text], count) for text, count in counts.items()), key=lambda pair: not had_help(pair[0]))


def had_help(rollout: Rollout) -> bool:
    return any(segment["source"] not in ("policy", "environment") for segment in rollout["segments"])

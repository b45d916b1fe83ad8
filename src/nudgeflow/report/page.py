"""The HTML report: the data that it shows, and the layout of its charts. It is one self-contained file."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from nudgeflow.evaluation.intervals import format_difference
from nudgeflow.evaluation.scores import Result, scores_by_id
from nudgeflow.problem import Problem
from nudgeflow.report.formats import duration, score_with_interval, shorten

MAX_POINTS = 150
TITLES = {
    "reward": "Reward of unaided rollouts",
    "varied_group_share": "Share of groups whose rewards differ",
    "response_length": "Response length, in tokens",
    "entropy": "Entropy of the policy, in nats a token",
    "approx_kl": "Approximate KL from the policy that sampled",
    "intervention_share": "Share of tokens that the judge wrote",
    "tokens_per_second": "Tokens a second",
    "loss": "Loss of SFT and of feedback",
}

STAGE_COLOURS = ("#4c6ef5", "#e8890c", "#9c4dcc", "#0c9c8a", "#d6457f", "#7a8b1f")
CONFIDENT = 0.9  # an answer with this probability may show that a gold is wrong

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
    """All that a report shows."""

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
    live: Mapping[str, Mapping[str, float]] = field(
        default_factory=dict
    )  # by version: its users' `score` and `ratings`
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


@dataclass(frozen=True)
class Axis:
    ticks: list[float]

    @classmethod
    def covering(cls, values: Sequence[float]) -> "Axis":
        """Round ticks that span the values and zero."""
        low, high = min(0, *values), max(0, *values)
        rough = (high - low or 1) / 4
        power = 10 ** math.floor(math.log10(rough))
        gap = next(factor * power for factor in (1, 2, 2.5, 5, 10) if factor * power >= rough)
        first = math.floor(low / gap)
        return cls([index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)])

    def place(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


@dataclass(frozen=True)
class Line:
    stage: str
    left: float  # where the stage begins and ends
    right: float
    points: list[tuple[float, float]]  # from the top left


@dataclass(frozen=True)
class Chart:
    title: str
    axis: Axis
    steps: int
    lines: list[Line]


def plotted_metrics(stage: str) -> list[str]:
    # The losses of RL methods are on scales of their own, so they make no curve across phases.
    if stage.startswith("rl:"):
        return [metric for metric in TITLES if metric != "loss"]
    return ["loss"] if stage in ("sft", "feedback") else []


def charts(stages: Sequence[StageRecord]) -> list[Chart]:
    stages = [each for each in stages if "steps" in each.totals]  # not those that were skipped
    found = (_chart(metric, [each for each in stages if metric in plotted_metrics(each.name)]) for metric in TITLES)
    return [chart for chart in found if chart]


def _chart(metric: str, stages: Sequence[StageRecord]) -> Chart | None:
    """One metric, with the stages end to end."""
    curves = [_thinned(stage.curves.get(metric, [])) for stage in stages]
    if not any(curves):
        return None
    axis = Axis.covering([value for curve in curves for _, value in curve])
    total, done, lines = sum(stage.totals["steps"] for stage in stages), 0, []
    for stage, curve in zip(stages, curves, strict=True):
        points = [(round(100 * (done + step - 0.5) / total, 2), 100 - axis.place(value)) for step, value in curve]
        start, done = done, done + stage.totals["steps"]
        lines.append(Line(stage.name, round(100 * start / total, 2), round(100 * done / total, 2), points))
    return Chart(TITLES[metric], axis, total, lines)


def _thinned(curve: Curve) -> list[tuple[float, float]]:
    """A long curve as the means of runs of steps."""
    finite = sorted(point for point in curve if math.isfinite(point[1]))
    size = math.ceil(len(finite) / MAX_POINTS) or 1
    runs = (finite[start : start + size] for start in range(0, len(finite), size))
    return [(fmean(step for step, _ in run), fmean(value for _, value in run)) for run in runs]


def render_report(evidence: Evidence) -> bytes:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(score=score_with_interval, gain=format_difference, duration=duration, shorten=shorten)
    environment.filters.update(groups=sample_groups, distinct=distinct, axis=Axis.covering)
    environment.tests.update(helped=had_help)
    phases = [stage.name for stage in evidence.stages if stage.name.startswith("rl:")]
    colours = {name: STAGE_COLOURS[index % len(STAGE_COLOURS)] for index, name in enumerate(phases)}
    page = environment.get_template("report.html").render(
        **vars(evidence), charts=charts(evidence.stages), colours=colours
    )
    return page.encode(errors="replace")  # JSON can hold half of a surrogate pair, and UTF-8 cannot

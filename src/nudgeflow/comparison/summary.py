"""From each run's figures to each method's: means over seeds, with 95% intervals."""

import math
from collections.abc import Sequence
from operator import itemgetter
from statistics import fmean, stdev
from typing import Any, TypedDict

import numpy as np
from scipy.special import stdtrit

EQUAL_TIME = "validation at equal time"
COSTS = ("samples", "tokens", "seconds")

Curve = dict[str, list[float]]  # a column each for step, samples, tokens, seconds, cpu_seconds and score


class Run(TypedDict):
    method: str
    seed: int
    scores: dict[str, float]  # on validation, and on each benchmark
    curve: Curve
    totals: dict[str, int]
    stages: dict[str, str]  # their keys


class Estimate(TypedDict):
    mean: float
    interval: list[float] | None  # one seed gives none


def estimate(values: Sequence[float]) -> Estimate:
    """By Student's t, as a bootstrap of a handful of seeds is far too narrow."""
    mean, count = fmean(values), len(values)
    if count < 2:
        return {"mean": mean, "interval": None}
    margin = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
    return {"mean": mean, "interval": [mean - margin, mean + margin]}


def summarise(runs: Sequence[Run], clock: str) -> dict[str, Any]:
    """Every method must have run with the same seeds. The first is the baseline."""
    names = list(dict.fromkeys(run["method"] for run in runs))
    grouped = {name: sorted((run for run in runs if run["method"] == name), key=itemgetter("seed")) for name in names}
    equal_seconds = min(run["curve"][clock][-1] for run in runs)  # as far as every run got
    scores = {name: _scores(own, clock, equal_seconds) for name, own in grouped.items()}
    curves = {name: _mean_curve(own, clock) for name, own in grouped.items()}
    baseline = names[0]
    methods = [
        {
            "name": name,
            "scores": {measure: estimate(values) for measure, values in scores[name].items()},
            "minus_baseline": None if name == baseline else _paired(scores[name], scores[baseline]),
            "cost": {cost: curves[name][cost][-1] for cost in COSTS},
            "cost_to_match_baseline": _cost_to_reach(curves[name], curves[baseline]["score"][-1]["mean"]),
            "curve": curves[name],
        }
        for name in names
    ]
    seeds = [run["seed"] for run in grouped[baseline]]
    return {"baseline": baseline, "seeds": seeds, "clock": clock, "equal_seconds": equal_seconds, "methods": methods}


def _paired(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> dict[str, Estimate]:
    return {measure: estimate(np.subtract(values, theirs[measure]).tolist()) for measure, values in ours.items()}


def _scores(runs: Sequence[Run], clock: str, seconds: float) -> dict[str, list[float]]:
    at_equal_time = [float(np.interp(seconds, run["curve"][clock], run["curve"]["score"])) for run in runs]
    return {name: [run["scores"][name] for run in runs] for name in runs[0]["scores"]} | {EQUAL_TIME: at_equal_time}


def _mean_curve(runs: Sequence[Run], clock: str) -> dict[str, list[Any]]:
    """All seeds validate at the same steps. One that stopped early stays at its last point."""
    steps = max((run["curve"]["step"] for run in runs), key=len)

    def points(column: str) -> list[tuple[float, ...]]:
        columns = [run["curve"][column] for run in runs]
        return list(zip(*(each + each[-1:] * (len(steps) - len(each)) for each in columns), strict=True))

    costs = {cost: list(map(fmean, points(clock if cost == "seconds" else cost))) for cost in COSTS}
    return {"step": steps, **costs, "score": list(map(estimate, points("score")))}


def _cost_to_reach(curve: dict[str, list[Any]], target: float) -> dict[str, float] | None:
    """Where the mean curve first gets there, if it does."""
    scores = [point["mean"] for point in curve["score"]]
    if (reached := next((index for index, score in enumerate(scores) if score >= target), None)) is None:
        return None
    leg = slice(max(reached - 1, 0), reached + 1)
    return {cost: float(np.interp(target, scores[leg], curve[cost][leg])) for cost in COSTS}

"""A comparison's results: means over seeds with 95% intervals, as tables and as plots."""

import math
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypedDict

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.special import stdtrit

from nudgeflow.comparison.methods import BEFORE_RL

EQUAL_TIME = "validation at equal time"
COSTS = ("samples", "tokens", "seconds")

Curve = dict[str, list[float]]  # a column each for step, samples, tokens, seconds, cpu_seconds and score

Table = tuple[list[str], list[list[str]]]  # a header and rows

CLOCKS = {"seconds": "seconds", "cpu_seconds": "CPU seconds"}

DPI = 100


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
    segment = slice(max(reached - 1, 0), reached + 1)
    return {cost: float(np.interp(target, scores[segment], curve[cost][segment])) for cost in COSTS}


def tables(result: dict[str, Any]) -> Iterator[Table]:
    methods, before = result["methods"], result["before_rl"]
    measures = list(methods[0]["scores"])
    titles = [
        f"validation at {result['equal_seconds']:.3g} s" if measure == EQUAL_TIME else measure for measure in measures
    ]
    start = [[BEFORE_RL, *(f"{100 * before[each]:.1f}" if each in before else "" for each in measures)]]
    scores = [[method["name"], *(points(method["scores"][each]) for each in measures)] for method in methods]
    yield ["score, % [95%]", *titles], (start if before else []) + scores
    if others := methods[1:]:
        gains = [[each["name"], *(points(each["minus_baseline"][name], "+") for name in measures)] for each in others]
        yield [f"minus {result['baseline']}", *titles], gains
    units = [*COSTS[:-1], CLOCKS[result["clock"]]]
    costs = [[method["name"], *_costs(method["cost"]), *_costs(method["cost_to_match_baseline"])] for method in methods]
    yield ["cost", *units, f"to match {result['baseline']}: {units[0]}", *units[1:]], costs


def points(estimate: Estimate, sign: str = "") -> str:
    """As in `+4.2 [+1.0, +7.5]`."""
    mean, *bounds = (f"{100 * value:{sign}.1f}" for value in (estimate["mean"], *(estimate["interval"] or ())))
    return f"{mean} [{', '.join(bounds)}]" if bounds else mean


def _costs(cost: dict[str, float] | None) -> list[str]:
    if cost is None:
        return ["never", "", ""]
    return [f"{cost['samples']:,.0f}", f"{cost['tokens']:,.0f}", f"{cost['seconds']:,.1f}"]


def plot_curves(result: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    panels = figure.subplots(1, len(COSTS), sharey=True)
    for panel, cost in zip(panels, COSTS, strict=True):
        for index, method in enumerate(result["methods"]):
            spent, scores = method["curve"][cost], method["curve"]["score"]
            means = [100 * score["mean"] for score in scores]
            panel.plot(spent, means, marker=".", label=method["name"], **_style(index))
            if scores[0]["interval"]:
                low, high = 100 * np.array([score["interval"] for score in scores]).T
                panel.fill_between(spent, low, high, color=f"C{index}", alpha=0.12, linewidth=0)
        panel.set_xlabel(CLOCKS[result["clock"]] if cost == "seconds" else cost)
        panel.xaxis.set_major_formatter(EngFormatter(sep="") if cost != "seconds" else "{x:g}")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("validation score, %")
    figure.legend(handles=panels[0].lines, loc="outside right upper", frameon=False)
    figure.suptitle(_caption(result), fontsize="medium")
    figure.savefig(path, dpi=DPI)


def plot_scores(result: dict[str, Any], path: Path) -> None:
    names = [method["name"] for method in result["methods"]]
    sets = [name for name in result["methods"][0]["scores"] if name != EQUAL_TIME]
    figure = Figure(figsize=(2 + 3.3 * len(sets), 1.4 + 0.4 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(sets), sharey=True, squeeze=False)[0]
    for panel, name in zip(panels, sets, strict=True):
        for row, method in enumerate(result["methods"]):
            seeds = [100 * run["scores"][name] for run in result["runs"] if run["method"] == method["name"]]
            score = method["scores"][name]
            margin = 100 * (score["interval"][1] - score["mean"]) if score["interval"] else None
            panel.errorbar(100 * score["mean"], row, xerr=margin, marker="D", color=f"C{row}", capsize=3)
            panel.scatter(seeds, [row + 0.25] * len(seeds), color=f"C{row}", s=10, alpha=0.6)
        panel.set_xlabel(f"{name}, %")
        panel.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    figure.suptitle(_caption(result), fontsize="medium")
    figure.savefig(path, dpi=DPI)


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3]}  # there are ten colours


def _caption(result: dict[str, Any]) -> str:
    count = len(result["seeds"])
    return f"Means of {count} seeds, with 95% intervals" if count > 1 else "One seed"

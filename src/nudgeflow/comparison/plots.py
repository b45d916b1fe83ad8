"""A comparison as pictures."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from nudgeflow.comparison.summary import COSTS, EQUAL_TIME
from nudgeflow.comparison.tables import CLOCKS

DPI = 100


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

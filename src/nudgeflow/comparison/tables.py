"""A comparison as tables of text."""

from collections.abc import Iterator
from typing import Any

from nudgeflow.comparison.methods import BEFORE_RL
from nudgeflow.comparison.summary import COSTS, EQUAL_TIME, Estimate

Table = tuple[list[str], list[list[str]]]  # a header and rows

CLOCKS = {"seconds": "seconds", "cpu_seconds": "CPU seconds"}


def tables(result: dict[str, Any]) -> Iterator[Table]:
    methods, before = result["methods"], result["before_rl"]
    measures = list(methods[0]["scores"])
    titles = [
        f"validation at {result['equal_seconds']:.3g} s" if measure == EQUAL_TIME else measure for measure in measures
    ]
    start = [[BEFORE_RL, *(f"{100 * before[each]:.1f}" if each in before else "" for each in measures)]]
    scores = [[method["name"], *(points(method["scores"][each]) for each in measures)] for method in methods]
    yield ["score, % [95%]", *titles], (start if before else []) + scores
    if rivals := methods[1:]:
        gains = [[each["name"], *(points(each["minus_baseline"][name], "+") for name in measures)] for each in rivals]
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

"""Writes a part of the study to results.json, and its tables and plots to tables.md."""

import json
import re
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

from nudgeflow.comparison.results import Run, Table, plot_curves, points, summarise, tables
from nudgeflow.system.files import read_json, write_text

RESULTS = Path(__file__).resolve().parent
PAGE = RESULTS / "tables.md"


def publish(part: str, record: dict[str, Any]) -> None:
    """The other parts stay as they are."""
    path = RESULTS / "results.json"
    parts = (read_json(path) if path.exists() else {}) | {part: record}
    write_text(path, _compact(dict(sorted(parts.items()))))
    plot_curves(summarise(record["runs"], record["clock"]), RESULTS / f"study-{part}.png")
    opening, closing = f"<!-- study {part} -->\n", "<!-- end -->"
    before, found, rest = PAGE.read_text(encoding="utf-8").partition(opening)
    if found:
        write_text(PAGE, before + opening + markdown(part, record) + rest[rest.index(closing) :])


def markdown(part: str, record: dict[str, Any]) -> str:
    scores, gains, *details = (
        "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
        for header, rows in _tables(record)
    )
    plot = f"![Learning curves](study-{part}.png)"
    return "\n\n".join([scores, gains, plot, "<details><summary>Cost and tuning</summary>", *details, "</details>\n"])


def _tables(record: dict[str, Any]) -> Iterator[Table]:
    runs = _with_early_score(record["runs"])
    result = summarise(runs, record["clock"]) | {"before_rl": record["before_rl"]}
    scores, (header, gains), costs = tables(result)
    gains = [[f"{name} less {result['baseline']}", *cells] for name, *cells in gains]
    for ours, other in record["contrasts"]:
        reordered = sorted(runs, key=lambda run: run["method"] != other)  # which makes it the baseline
        [method] = [each for each in summarise(reordered, record["clock"])["methods"] if each["name"] == ours]
        gains.append([f"{ours} less {other}", *(points(gain, "+") for gain in method["minus_baseline"].values())])
    yield from (scores, (["paired difference", *header[1:]], gains), costs, _conduct(record))


def _with_early_score(runs: list[Run]) -> list[Run]:
    """Curves that end on one plateau differ in how soon they rise. This needs a first point that all runs share."""
    if len(steps := {run["curve"]["step"][1] for run in runs}) > 1:
        return runs
    name = f"validation at step {steps.pop()}"
    return [run | {"scores": {name: run["curve"]["score"][1], **run["scores"]}} for run in runs]


def _conduct(record: dict[str, Any]) -> Table:
    """How each arm was tuned, and what it did in a run."""
    tuned = record["tuning"]["validation"]
    rates = sorted({rate for scores in tuned.values() for rate in scores}, key=float)
    rows = []
    for name in dict.fromkeys([*record["methods"], *tuned]):
        scores = tuned.get(name, {})
        chosen = max(scores, key=scores.__getitem__, default=None)
        cells = {rate: ("**{:.1f}**" if rate == chosen else "{:.1f}").format(100 * scores[rate]) for rate in scores}
        totals = [run["totals"] for run in record["runs"] if run["method"] == name]
        rows.append([name, *(cells.get(rate, "") for rate in rates), *(_help(totals) if totals else [""] * 3)])
    header = ["validation in tuning", *(f"rate {rate}" for rate in rates), "interventions", "judge's tokens", "replays"]
    filled = [any(column) for column in zip(*rows, strict=True)]
    return list(compress(header, filled)), [list(compress(row, filled)) for row in rows]


def _help(totals: list[dict[str, int]]) -> list[str]:
    cuts, written, tokens, replays = (
        fmean(each.get(name, 0) for each in totals)
        for name in ("interventions", "corrected_tokens", "tokens", "replays")
    )
    judged = [f"{cuts:,.0f}", f"{written / tokens:.1%}"] if cuts else ["", ""]
    return [*judged, f"{replays:,.0f}" if replays else ""]


def _compact(value: Any) -> str:
    """Indented, but with each list of numbers on one line, and six digits to a fraction."""
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.6g}"))
    return re.sub(r"\[[-+\d.e,\s]+\]", lambda found: "".join(found[0].split()), json.dumps(rounded, indent=1)) + "\n"

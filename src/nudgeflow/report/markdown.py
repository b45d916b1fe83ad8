"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from nudgeflow.evaluation.intervals import format_difference
from nudgeflow.report.formats import duration, score_with_interval, verdicts

# Markup anywhere; what starts a list or a rule; and what a renderer would turn into a link or an emoji.
ACTIVE = re.compile(r"[\\`*_\[\]<>|&~#$@]|^[-+=]|(?<=\d)[.)](?= |$)|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def escape(text: object) -> str:
    """One line that renders as itself. Entities, because MLflow and Prefect honour different backslash escapes."""
    return ACTIVE.sub(lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))


def markdown_summary(summary: dict[str, Any]) -> str:
    """A page for the value that `nudgeflow run --json` prints."""
    model = summary["model"]
    parts = [f"# {escape(model['name'])}, version {model['version']}", *map(escape, verdicts(summary))]
    for name, scored in summary["evaluation"].items():
        parts += [f"## Scores on {escape(name)}", _scores(scored)]
    stages = [[each["name"], each["status"], each["attempts"], duration(each["seconds"])] for each in summary["stages"]]
    parts += ["## Stages", _table(["Stage", "Status", "Attempts", "Time"], stages)]
    if summary["notes"]:
        parts += ["## Notes", "\n".join(f"- {escape(note)}" for note in summary["notes"])]
    if summary["report"]:
        parts.append(f"The full report is on the version's page in MLflow, and in {escape(summary['report'])}")
    return "\n\n".join(parts) + "\n"


def _scores(scored: dict[str, Any]) -> str:
    gains = {model: format_difference(gain) for model, gain in scored["final_minus"].items()}
    rows = [
        [model, score_with_interval(figures), gains.get(model, ""), figures["problems"]]
        for model, figures in scored["models"].items()
    ]
    return _table(["Model", f"{scored['metric'].capitalize()} % [95%]", "Gain of the new model", "Problems"], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(escape, header), ["---"] * len(header), *(map(escape, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

"""How figures are written, the same on the page, in Markdown and in a terminal."""

from collections.abc import Mapping
from typing import Any

REPORT = "report.html"


def score_with_interval(figures: Mapping[str, Any] | None) -> str:
    """In percent, as in `42.0 [35.1, 49.2]`."""
    if figures is None or figures["score"] is None:
        return "none graded"
    low, high = figures["interval"]
    return f"{100 * figures['score']:.1f} [{100 * low:.1f}, {100 * high:.1f}]"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def shorten(text: str, limit: int) -> str:
    """Leaves out the middle, as a response's answer is at its end."""
    if len(text) <= limit:
        return text
    kept = limit // 2
    return f"{text[:kept]} [… {len(text) - 2 * kept:,} characters …] {text[-kept:]}"


def verdicts(summary: Mapping[str, Any]) -> list[str]:
    """Of the challengers, then of the run's own model."""
    judged = [*summary["gate"]["challengers"], {**summary["gate"], "version": summary["model"]["version"]}]
    return [f"Version {each['version']}. {each['reason']}" for each in judged]

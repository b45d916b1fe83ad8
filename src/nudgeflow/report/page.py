"""The HTML report: one file with no script, which asks for nothing else."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from nudgeflow.evaluation.intervals import format_difference
from nudgeflow.report.charts import Axis, charts
from nudgeflow.report.evidence import Evidence, distinct, had_help, sample_groups
from nudgeflow.report.formats import duration, score_with_interval, shorten

STAGE_COLOURS = ("#4c6ef5", "#e8890c", "#9c4dcc", "#0c9c8a", "#d6457f", "#7a8b1f")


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

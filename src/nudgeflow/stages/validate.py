"""Checks the data with Great Expectations, and stops the run before any training if it falls short."""

from typing import Any

from nudgeflow.data.checks import demonstration_table
from nudgeflow.data.validation import validate, validate_tables
from nudgeflow.errors import InputError
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.graders import check_sandbox
from nudgeflow.rewards.graders import open_grader
from nudgeflow.tracking.registry_state import read_registry_state
from nudgeflow.tracking.tracker import server_is_away


def run(context: Context) -> dict[str, Any]:
    check_sandbox(context.settings, context.key_inputs["graders"])
    ingested = context.inputs["ingest"].folder
    data = context.settings.data
    if context.settings.gym:
        result = validate_tables([demonstration_table(data, ingested, name) for name in data.names], context.output)
    else:
        with open_grader(context.settings.rewards) as grader:
            result = validate(data, ingested, context.output, grader, _champion_profile(context))
    docs = context.output / "data_docs"
    context.run.attach(docs)
    if not result["passed"]:
        failures = [f"  {failure}" for failure in result["failures"]]
        report = [f"The report: {docs / 'index.html'}", "MLflow has a copy, with this stage's run."]
        raise InputError("\n".join(["The data failed validation:", *failures, *report]))
    context.notes += result["warnings"]
    return result


def _champion_profile(context: Context) -> dict[str, Any] | None:
    if context.settings.data.on_drift != "stop" and server_is_away(context.workspace):
        context.notes.append(
            "The data was not checked for drift, as MLflow, which has the champion's profile, was away."
        )
        return None
    # Deliberately not in the key: data is checked for drift when it is new, not again after each promotion.
    champion = read_registry_state(context.registry)["champion"]
    return context.registry.read(champion["run_id"], "profile.json") if champion else None

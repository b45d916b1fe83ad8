"""Gathers what a new version's report shows from the stages' outputs and MLflow, and publishes it."""

from collections.abc import Iterator
from typing import Any

from mlflow import MlflowClient

from nudgeflow.data.profile import label_drift
from nudgeflow.evaluation.breakdown import break_down
from nudgeflow.evaluation.scores import Result, describe_choice, results_file
from nudgeflow.evaluation.sets import NEW_ROWS
from nudgeflow.feedback.records import LIVE
from nudgeflow.pipeline.baselines import CHAMPION
from nudgeflow.pipeline.champion import REGISTRY_STATE
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.summary import gather_notes
from nudgeflow.problem import Problem
from nudgeflow.report.formats import REPORT
from nudgeflow.report.page import (
    Curve,
    Evidence,
    StageRecord,
    find_changes,
    find_disputed,
    plotted_metrics,
    render_report,
)
from nudgeflow.system.files import read_json, read_json_lines
from nudgeflow.tracking.lineage import ROLLOUTS, read_lineage, score_history
from nudgeflow.tracking.registry import Version
from nudgeflow.tracking.tracker import PARENT_TAG

VERSIONS_SHOWN = 26


def publish_report(context: Context, version: Version) -> None:
    client, inputs, version_run_id = context.run.tracker.client, context.inputs, version.run_id
    exported = inputs["export"].result
    choice = describe_choice(exported) if "validation" in exported else ""
    notes = gather_notes(context.settings, (each.manifest for each in context.earlier.values()))
    answers = {name: _answers(context, name) for name in inputs["evaluate"].result}
    evidence = Evidence(
        lineage=read_lineage(context.registry, str(version.number)),
        gate=inputs["gate"].result,
        evaluation=read_json(context.inputs["evaluate"].folder / "summary.json"),
        changes={name: find_changes(*each) for name, each in answers.items()},
        stages=list(_stage_records(context)),
        notes=[note for note in notes if note != choice],
        choice=choice,
        breakdowns={
            name: {"incumbent": break_down(problems, before), "final": break_down(problems, after)}
            for name, (problems, before, after) in answers.items()
        },
        history=score_history(context.registry, VERSIONS_SHOWN),
        live=read_json(inputs["ratings"].folder / LIVE) if "ratings" in inputs else {},
        disputed=_disputed(context),
        label_drift=_label_drift(context),
        films={
            name: [pair for pair in zip(before, after, strict=True) if "film" in pair[0]]
            for name, (_, before, after) in answers.items()
            if context.settings.gym
        },
    )
    (context.output / REPORT).write_bytes(render_report(evidence))
    for run_id in filter(None, [version_run_id, context.run.tags.get(PARENT_TAG)]):
        client.log_artifact(run_id, str(context.output / REPORT))
    rows = [_table_row(stage.name, rollout) for stage in evidence.stages for rollout in stage.rollouts]
    # MLflow would append to the table that an earlier attempt logged.
    if rows and ROLLOUTS not in [artifact.path for artifact in client.list_artifacts(version_run_id)]:
        client.log_table(version_run_id, {column: [row[column] for row in rows] for column in rows[0]}, ROLLOUTS)


def _answers(context: Context, set_name: str) -> tuple[dict[str, Problem], list[Result], list[Result]]:
    """The problems by id, then the results of the incumbent and of the final model."""
    problems = context.scored_set(set_name)
    evaluated, incumbent = context.inputs["evaluate"].folder, context.inputs["gate"].result["incumbent"]
    if not results_file(
        evaluated, set_name, incumbent
    ).exists():  # it is a challenger, which is not scored on validation
        incumbent = CHAMPION if results_file(evaluated, set_name, CHAMPION).exists() else "base"
    before, after = (read_json_lines(results_file(evaluated, set_name, model)) for model in (incumbent, "final"))
    return {problem.id: problem for problem in problems}, before, after


def _disputed(context: Context) -> list[tuple[Problem, Result]]:
    answers = results_file(context.inputs["evaluate"].folder, NEW_ROWS, CHAMPION)
    return find_disputed(context.scored_set(NEW_ROWS), read_json_lines(answers)) if answers.exists() else []


def _label_drift(context: Context) -> list[tuple[str, float, float]]:
    profile = read_json(context.inputs["validate"].folder / "profile.json")
    champion = read_json(context.inputs["gate"].folder / "gate.json")[REGISTRY_STATE]["champion"]
    if not champion or "labels" not in profile:
        return []
    return label_drift(context.registry.read(champion["run_id"], "profile.json") or {}, profile)


def _stage_records(context: Context) -> Iterator[StageRecord]:
    client = context.run.tracker.client
    methods = {f"rl:{phase.name}": phase.method for phase in context.settings.rl.phases}
    for output in context.earlier.values():
        stage, manifest = output.stage, output.manifest
        metrics = [*plotted_metrics(stage.name), "seconds"] if "steps" in manifest.result else []
        curves = {metric: _curve(client, manifest.mlflow_run_id, metric) for metric in metrics}
        yield StageRecord(
            name=stage.name,
            cached=manifest.parent_run_id != context.run.tags.get(PARENT_TAG),
            # The manifest times only the last attempt of a stage that was resumed.
            seconds=max(manifest.seconds, sum(seconds for _, seconds in curves.get("seconds", []))),
            totals=manifest.result,
            method=methods.get(stage.name, ""),
            curves=curves,
            rollouts=read_json_lines(output.folder / "rollouts.jsonl") if "rollouts.jsonl" in manifest.files else [],
        )


def _curve(client: MlflowClient, run_id: str, metric: str) -> Curve:
    return [(point.step, point.value) for point in client.get_metric_history(run_id, metric)]


def _table_row(phase: str, rollout: dict[str, Any]) -> dict[str, Any]:
    def text(*sources: str, between: str = "") -> str:
        return between.join(segment["text"] for segment in rollout["segments"] if segment["source"] in sources)

    return {
        "phase": phase,
        "step": rollout["policy_version"] + 1,
        "prompt": rollout["prompt"],
        "response": text("policy", "corrector", "replay", "mixture", "environment"),
        "reward": rollout["reward"],
        "cut": text("cut", between=" … "),
        "corrections": text("corrector", between=" … "),
        "replayed": text("replay"),
    }

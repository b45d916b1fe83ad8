"""Gathers a new version's lineage and evidence from the stages' outputs and MLflow, and publishes its report."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version as installed_version
from typing import Any

from mlflow import MlflowClient

from nudgeflow.config.data import DataSettings
from nudgeflow.data.profile import label_drift
from nudgeflow.evaluation.breakdown import break_down
from nudgeflow.evaluation.scores import Result, describe_choice, results_file
from nudgeflow.evaluation.sets import NEW_ROWS
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.rivals import CHAMPION
from nudgeflow.pipeline.store import Manifest
from nudgeflow.pipeline.summary import gather_notes
from nudgeflow.problem import Problem
from nudgeflow.redaction import public
from nudgeflow.report.evidence import Curve, Evidence, StageRecord, find_changes, find_disputed
from nudgeflow.report.formats import REPORT
from nudgeflow.report.page import plotted_metrics, render_report
from nudgeflow.system.files import read_json, read_json_lines
from nudgeflow.tracking.lineage import ROLLOUTS, read_lineage, reproduction, score_history
from nudgeflow.tracking.registry import Version
from nudgeflow.tracking.tracker import PARENT_TAG, PREFECT_TAG
from nudgeflow.workspace.repository import Workspace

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
    if not results_file(evaluated, set_name, incumbent).exists():  # a challenger has won, and sits no validation
        incumbent = CHAMPION if results_file(evaluated, set_name, CHAMPION).exists() else "base"
    before, after = (read_json_lines(results_file(evaluated, set_name, model)) for model in (incumbent, "final"))
    return {problem.id: problem for problem in problems}, before, after


def _disputed(context: Context) -> list[tuple[Problem, Result]]:
    answers = results_file(context.inputs["evaluate"].folder, NEW_ROWS, CHAMPION)
    return find_disputed(context.scored_set(NEW_ROWS), read_json_lines(answers)) if answers.exists() else []


def _label_drift(context: Context) -> list[tuple[str, float, float]]:
    profile = read_json(context.inputs["validate"].folder / "profile.json")
    champion = read_json(context.inputs["gate"].folder / "gate.json")["standing"]["champion"]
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
            rollouts=read_json_lines(output.folder / "rollouts.jsonl") if stage.kind == "rl" else [],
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


def trace(context: Context) -> dict[str, Any]:
    """The context is that of the register stage, which has no manifest yet."""
    workspace, settings, earlier, run = context.workspace, context.settings, context.earlier, context.run
    finished = {name: each.manifest for name, each in earlier.items()}
    manifests = finished.values()
    models = {
        name: fingerprint
        for each in earlier.values()
        for (name, _), fingerprint in zip(each.stage.models, each.manifest.key_inputs["models"], strict=True)
    }
    register = {"name": "register", "key": context.entry.key, "mlflow_run_id": run.id, "cached": False}
    register |= {"mlflow_experiment_id": run.tracker.experiment_id, "image": run.tags.get("nudgeflow.image")}
    datasets = finished["ingest"].result["datasets"]
    start = finished["start"].result if "start" in finished else None
    lineage = {
        "base_model": {"name": settings.model.name, "fingerprint": models.pop(settings.model.name)},
        "started_from": start if start and "version" in start else None,
        "shipped": finished["export"].result["shipped"],
        "precision": finished["export"].result["precision"],
        "other_models": [{"name": name, "fingerprint": fingerprint} for name, fingerprint in models.items()],
        "plugins": {path: sha for manifest in manifests for path, sha in manifest.plugin_files.items()},
        "plugin_modules": {name: sha for manifest in manifests for name, sha in manifest.plugin_modules.items()},
        "libraries": {manifest.stage: manifest.key_inputs["libraries"] for manifest in manifests},
        "datasets": [_dataset(dataset, settings.data, finished["validate"]) for dataset in datasets],
        **_git_state(workspace, run.tags),
        "nudgeflow_version": installed_version("nudgeflow"),
        "stages": [*(_stage(manifest, run.tags.get(PARENT_TAG)) for manifest in manifests), register],
        "tracking_uri": workspace.tracking_uri,
        "mlflow_run_id": run.tags.get(PARENT_TAG),
        "prefect_flow_run_id": run.tags.get(PREFECT_TAG),
        "prefect_flow_run_url": run.tags.get("prefect.flow_run_url"),
        "params": context.params,
        "settings": settings.model_dump(mode="json"),
    }
    lineage = public(lineage)
    return lineage | {"reproduce": reproduction(lineage, finished["export"].result["weights_sha256"])}


def _dataset(ingested: dict[str, Any], data: DataSettings, validated: Manifest) -> dict[str, Any]:
    name = ingested["name"]
    role = "train" if name in data.train_names else "sft" if name == data.sft else "benchmark"
    # The dataset's own page, as the links in the index lead nowhere inside MLflow's viewer.
    folder = f"data_docs/validations/{name.replace('.', '_')}/validate/"
    page = next((file for file in validated.files if file.startswith(folder)), "data_docs/index.html")
    return ingested | {"role": role, "validation_report": page}


def _stage(manifest: Manifest, parent_run_id: str | None) -> dict[str, Any]:
    stored = manifest.model_dump(include={"key", "mlflow_run_id", "mlflow_experiment_id", "image"})
    return {"name": manifest.stage, **stored, "cached": manifest.parent_run_id != parent_run_id}


def _git_state(workspace: Workspace, tags: Mapping[str, str]) -> dict[str, Any]:
    """Under a flow, as it was when the flow started: this stage may run where there is no repository."""
    if PARENT_TAG in tags:
        commit, dirty = tags.get("mlflow.source.git.commit"), tags.get("nudgeflow.git_dirty") == "true"
    else:
        commit, dirty = workspace.git("rev-parse", "HEAD"), bool(workspace.git("status", "--porcelain"))
    return {"git_commit": commit, "git_dirty": dirty}

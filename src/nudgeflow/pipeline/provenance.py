"""Gathers a new version's lineage from the manifests of the stages that made it."""

from collections.abc import Mapping
from importlib.metadata import version as installed_version
from typing import Any

from nudgeflow.config.data import DataSettings
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.store import Manifest
from nudgeflow.system.redaction import public
from nudgeflow.tracking.reproduction import reproduction
from nudgeflow.tracking.tracker import PARENT_TAG, PREFECT_TAG
from nudgeflow.workspace.repository import Workspace


def trace(context: Context) -> dict[str, Any]:
    """The context is that of the register stage, which has no manifest yet."""
    workspace, settings, earlier, run = context.workspace, context.settings, context.earlier, context.run
    finished = {name: each.manifest for name, each in earlier.items()}
    manifests = finished.values()
    models = {
        name: fingerprint
        for each in earlier.values()
        for (name, _), fingerprint in zip(each.stage.models, each.manifest.ingredients["models"], strict=True)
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
        "libraries": {manifest.stage: manifest.ingredients["libraries"] for manifest in manifests},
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

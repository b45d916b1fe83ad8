"""Where a model version came from. It is stored with the version, so the registry alone can answer."""

import json
from collections.abc import Sequence
from typing import Any

from nudgeflow.errors import InputError
from nudgeflow.stages.store import Manifest
from nudgeflow.tracking.registry import Registry
from nudgeflow.tracking.runs import PARENT_TAG, PREFECT_TAG, StageRun, run_link
from nudgeflow.workspace import Workspace, without_credentials

LINEAGE = "lineage.json"


def trace(
    workspace: Workspace, settings: dict[str, Any], finished: Sequence[Manifest], run: StageRun, key: str
) -> dict[str, Any]:
    """`run` and `key` are those of the register stage, which has no manifest yet."""
    by_name = {manifest.stage: manifest for manifest in finished}
    stages = [(m.stage, m.key, m.mlflow_run_id, m.mlflow_experiment_id) for m in finished]
    stages.append(("register", key, run.id, run.tracker.experiment_id))
    return {
        "base_model": {"name": settings["model"]["name"], "fingerprint": by_name["prepare"].ingredients["models"][0]},
        "datasets": by_name["ingest"].result["datasets"],
        "git_commit": workspace.git("rev-parse", "HEAD"),
        "git_dirty": bool(workspace.git("status", "--porcelain")),
        "stages": [dict(zip(("name", "key", "mlflow_run_id", "mlflow_experiment_id"), s, strict=True)) for s in stages],
        "mlflow_run_id": run.tags.get(PARENT_TAG),
        "prefect_flow_run_id": run.tags.get(PREFECT_TAG),
        "settings": json.loads(without_credentials(json.dumps(settings))),
    }


def read_lineage(registry: Registry, reference: str) -> dict[str, Any]:
    """`reference` is an alias or a version number."""
    version = registry.resolve(reference)
    if "gate_key" not in version.tags:
        raise InputError(f"nudgeflow did not register version {version.version} of {registry.name}: it has no lineage.")
    model = {"name": registry.name, "version": int(version.version), "rolled_back": "rolled_back" in version.tags}
    model |= {key: version.tags[key] for key in ("weights_sha256", "decision", "reason")}
    return {"model": model, **registry.read(str(version.run_id), LINEAGE)}


def describe(lineage: dict[str, Any], reason: str) -> str:
    """Markdown for the version's page in the MLflow UI."""
    links = [f"[{s['name']}]({run_link(s['mlflow_experiment_id'], s['mlflow_run_id'])})" for s in lineage["stages"]]
    datasets = [f"`{each['name']}` at `{each['dvc_hash'] or each['revision']}`" for each in lineage["datasets"]]
    base = lineage["base_model"]
    return "\n".join(
        [
            f"{reason}\n",
            f"- Stages: {' → '.join(links)}",
            f"- Datasets: {', '.join(datasets)}",
            f"- Base model: `{base['name']}` at `{base['fingerprint']}`",
            f"- Git commit: `{lineage['git_commit']}`{', with uncommitted changes' if lineage['git_dirty'] else ''}",
        ]
    )

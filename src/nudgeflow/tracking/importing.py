"""Registers a model that was trained elsewhere, with the files that later runs read from a champion."""

from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from mlflow.entities.model_registry import ModelVersion

from nudgeflow.config.settings import Settings
from nudgeflow.report.markdown import escape
from nudgeflow.system.files import digest_files, digest_value, read_json
from nudgeflow.system.redaction import public
from nudgeflow.tracking.lineage import LINEAGE
from nudgeflow.tracking.registry import Registry
from nudgeflow.tracking.tracker import NOTE_TAG, Tracker


def import_champion(
    registry: Registry, settings: Settings, folder: Path, origin: dict[str, str], weights_sha256: str
) -> ModelVersion:
    """`origin` has the model's name and fingerprint. If it is the champion already, nothing changes."""
    digest, tracker = digest_value(digest_files(folder)), Tracker(registry.workspace, registry.name)
    reason = f"Imported from {origin['name']}. No gate judged it."
    precision = read_json(folder / "config.json")["dtype"]
    with registry.lock():
        champion = registry.standing()["champion"]
        if champion and champion["model_digest"] == digest:
            return registry.resolve(str(champion["version"]))
        client = tracker.client
        run_id = client.create_run(
            tracker.experiment_id, tags={NOTE_TAG: escape(reason)}, run_name="import"
        ).info.run_id
        # What it was trained on is unknown, so no row is withheld from the gate and no drift is measured.
        files: dict[str, Any] = {
            LINEAGE: _lineage(registry, settings, origin, run_id, precision),
            "trained_on.json": [],
            "profile.json": None,
        }
        for name, content in files.items():
            client.log_dict(run_id, content, name)
        tags = {
            "decision": "promoted",
            "reason": reason,
            "judged_against": str(champion["version"]) if champion else "base",  # what a rollback restores
            "gate_key": f"import-{run_id}",
            "weights_sha256": weights_sha256,
            "shipped": "import",
            "precision": precision,
            "model_digest": digest,
        }
        version = registry.add_version(folder, run_id, settings.evaluation.max_new_tokens, tags, escape(reason))
        registry.promote(version)
    client.update_run(run_id, name=f"v{version.version} imported")
    client.set_terminated(run_id)
    return version


def _lineage(
    registry: Registry, settings: Settings, origin: dict[str, str], run_id: str, precision: str
) -> dict[str, Any]:
    lineage: dict[str, Any] = {
        "imported": True,
        "base_model": origin,
        "precision": precision,
        **{name: [] for name in ("other_models", "datasets", "stages")},
        **dict.fromkeys(("started_from", "git_commit", "prefect_flow_run_id", "prefect_flow_run_url")),
        "git_dirty": False,
        "nudgeflow_version": installed_version("nudgeflow"),
        "tracking_uri": registry.workspace.tracking_uri,
        "mlflow_run_id": run_id,
        "settings": settings.model_dump(mode="json"),
        "reproduce": "",
    }
    return dict(public(lineage))

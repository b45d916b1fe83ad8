"""Registers a model that was trained elsewhere, with the files that later runs read from a champion."""

from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from nudgeflow.config.settings import Settings
from nudgeflow.redaction import public
from nudgeflow.report.markdown import escape
from nudgeflow.system.files import read_json
from nudgeflow.tracking.promotion import lift_hold, set_champion
from nudgeflow.tracking.registry import LINEAGE, Registry, Version, folder_digest
from nudgeflow.tracking.registry_state import read_registry_state
from nudgeflow.tracking.tracker import NOTE_TAG, Tracker
from nudgeflow.tracking.version_rows import TRAINED_ON


def import_champion(
    registry: Registry, settings: Settings, folder: Path, origin: dict[str, str], weights_sha256: str
) -> Version:
    """`origin` has the model's name and fingerprint. An import that was cut short is finished, not repeated."""
    digest, tracker = folder_digest(folder), Tracker(registry.workspace, registry.name)
    with registry.lock():
        champion = registry.champion() if read_registry_state(registry)["champion"] else None
        same = [each for each in registry.versions() if each.facts["model_digest"] == digest]
        unfinished = [
            each for each in same if each.facts.get("shipped") == "import" and each.facts["decision"] == "kept"
        ]
        version = champion if champion in same else next(iter(unfinished), None)
        version = set_champion(
            registry, version or _add_version(registry, tracker, settings, folder, origin, weights_sha256)
        )
        lift_hold(registry)
    if version.facts.get("shipped") == "import":
        tracker.client.update_run(version.run_id, "FINISHED", f"v{version.number} imported")
    return version


def _add_version(
    registry: Registry, tracker: Tracker, settings: Settings, folder: Path, origin: dict[str, str], weights_sha256: str
) -> Version:
    reason, client = f"Imported from {origin['name']}. No gate judged it.", tracker.client
    precision = read_json(folder / "config.json")["dtype"]
    run_id = client.create_run(tracker.experiment_id, tags={NOTE_TAG: escape(reason)}, run_name="import").info.run_id
    client.set_terminated(run_id, "KILLED")  # until the import has finished
    # What it was trained on is unknown, so no row is withheld from the gate and no drift is measured.
    files: dict[str, Any] = {
        LINEAGE: _lineage(registry, settings, origin, run_id, precision),
        TRAINED_ON: [],
        "profile.json": None,
    }
    for name, content in files.items():
        client.log_dict(run_id, content, name)
    facts = {
        "decision": "kept",  # until it has the alias
        "reason": reason,
        "gate_key": f"import-{run_id}",
        "weights_sha256": weights_sha256,
        "shipped": "import",
        "precision": precision,
        "model_digest": folder_digest(folder),
    }
    return registry.add_version(folder, run_id, facts, escape(reason))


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

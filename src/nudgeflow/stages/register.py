"""Registers the export, promoted or not, moves the alias if the gate said so, and publishes the report."""

import sys
import traceback
from typing import Any

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.keys import champion_pin, unpin_champion
from nudgeflow.pipeline.provenance import trace
from nudgeflow.pipeline.reporting import publish_report
from nudgeflow.pipeline.request import ChampionMovedError
from nudgeflow.system.errors import disk_was_full
from nudgeflow.system.files import read_json, write_json, write_text
from nudgeflow.system.redaction import redact
from nudgeflow.tracking.approval import awaiting_tags
from nudgeflow.tracking.lineage import LINEAGE, REPRODUCTION, training_tags
from nudgeflow.tracking.version_page import describe


def run(context: Context) -> dict[str, Any]:
    registry = context.registry
    gate = read_json(context.inputs["gate"].folder / "gate.json")
    with registry.lock():
        # An attempt that died may have got this far already.
        version = next(iter(registry.tagged("gate_key", gate["key"])), None)
        if version is None or not _is_settled(context, version):
            _check_standing(context, gate, version)
            version = version or _add_version(context, gate)
            if gate["decision"] == "promoted":
                _check_standing(context, gate, version)  # the upload takes long, and other machines have other locks
                registry.promote(version)
        registry.tag(version, "settled", "true")
    model = {"name": registry.name, "version": int(version.version), "weights_sha256": version.tags["weights_sha256"]}
    write_json(context.output / "model.json", model)
    _try_to_report(context, version)
    return model


def _check_standing(context: Context, gate: dict[str, Any], version: ModelVersion | None) -> None:
    if context.registry.standing() != gate["standing"]:
        if version:
            context.registry.tag(version, "decision", "superseded")
        unpin_champion(context.workspace, context.settings, context.inputs["evaluate"].manifest)
        raise ChampionMovedError("The champion changed after this model was evaluated. Run again to compare.")


def _is_settled(context: Context, version: ModelVersion) -> bool:
    """Whether the gate's decision has been carried out, whatever has happened to the alias since."""
    champion = context.registry.champion()
    if champion is not None and champion.version == version.version:
        return True
    return version.tags["decision"] == "kept" or "settled" in version.tags or "rolled_back" in version.tags


def _add_version(context: Context, gate: dict[str, Any]) -> ModelVersion:
    settings, inputs = context.settings, context.inputs
    lineage = trace(context)
    write_json(context.output / LINEAGE, lineage)
    write_text(context.output / REPRODUCTION, lineage["reproduce"])
    # With these, later runs need nothing but the registry to check for drift and to judge fairly.
    profile, trained_on = inputs["validate"].folder / "profile.json", inputs["gate"].folder / "trained_on.json"
    for path in (context.output / LINEAGE, context.output / REPRODUCTION, profile, trained_on):
        context.run.attach(path)
    export, champion = inputs["export"], gate["standing"]["champion"]
    pin = champion_pin(context.workspace, settings, inputs["evaluate"].manifest.ingredients)
    tags = {
        "decision": gate["decision"],
        "reason": gate["reason"],
        "judged_against": str(champion["version"]) if champion else "base",
        "gate_key": gate["key"],
        "weights_sha256": export.result["weights_sha256"],
        "shipped": export.result["shipped"],
        "precision": export.result["precision"],
        "model_digest": export.manifest.digest(),
        **training_tags(lineage),
        **(awaiting_tags(pin) if gate["awaiting_approval"] else {}),
    }
    limit = settings.evaluation.max_new_tokens
    description = describe(lineage, gate["reason"])
    return context.registry.add_version(export.folder, context.run.id, limit, tags, description)


def _try_to_report(context: Context, version: ModelVersion) -> None:
    """The version stands whatever goes wrong here."""
    try:
        publish_report(context, int(version.version), str(version.run_id))
    except Exception as error:
        if disk_was_full(error) or isinstance(error, MlflowException):
            raise  # these pass, and a retry finds the version
        print(redact(traceback.format_exc()), file=sys.stderr)
        folder = context.entry.folder.relative_to(context.workspace.root)
        remedy = f"To try again, delete {folder} and run again: that makes no new version."
        context.notes.append(redact(f"The report failed ({type(error).__name__}: {error}). {remedy}"))

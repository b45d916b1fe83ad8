"""Registers the export, promoted or not, and moves the alias if the gate said so."""

from typing import Any

from mlflow.entities.model_registry import ModelVersion

from nudgeflow.files import read_json, write_json
from nudgeflow.stages.context import Context
from nudgeflow.stages.request import ChampionMovedError
from nudgeflow.tracking.lineage import LINEAGE, describe, trace


def run(context: Context) -> dict[str, Any]:
    registry = context.registry
    gate = read_json(context.pipeline.folder("gate") / "gate.json")
    with registry.lock():
        # An attempt that died may have got this far already.
        version = next(iter(registry.tagged("gate_key", gate["key"])), None)
        if version is None or not _is_settled(context, version):
            if registry.standing() != gate["standing"]:
                if version:
                    registry.tag(version, "decision", "superseded")
                context.pipeline.champion_pin().unlink(missing_ok=True)
                raise ChampionMovedError("The champion changed after this model was evaluated. Run again to compare.")
            version = version or _add_version(context, gate)
            if gate["decision"] == "promoted":
                registry.promote(version)
        registry.tag(version, "settled", "true")
    model = {"name": registry.name, "version": int(version.version), "weights_sha256": version.tags["weights_sha256"]}
    write_json(context.output / "model.json", model)
    return model


def _is_settled(context: Context, version: ModelVersion) -> bool:
    """Whether the gate's decision has been carried out, whatever has happened to the alias since."""
    champion = context.registry.champion()
    if champion is not None and champion.version == version.version:
        return True
    return version.tags["decision"] == "kept" or "settled" in version.tags or "rolled_back" in version.tags


def _add_version(context: Context, gate: dict[str, Any]) -> ModelVersion:
    pipeline = context.pipeline
    settings = context.settings.model_dump(mode="json")
    lineage = trace(pipeline.workspace, settings, list(pipeline.finished.values()), context.run, context.entry.key)
    write_json(context.output / LINEAGE, lineage)
    # With these, later runs need nothing but the registry to check for drift and to judge fairly.
    profile, trained_on = pipeline.folder("validate") / "profile.json", pipeline.folder("gate") / "trained_on.json"
    for path in (context.output / LINEAGE, profile, trained_on):
        context.run.attach(path)
    export, champion = pipeline.finished["export"], gate["standing"]["champion"]
    tags = {
        "decision": gate["decision"],
        "reason": gate["reason"],
        "judged_against": str(champion["version"]) if champion else "base",
        "gate_key": gate["key"],
        "weights_sha256": export.result["weights_sha256"],
        "model_digest": export.digest(),
    }
    limit = context.settings.evaluation.max_new_tokens
    description = describe(lineage, gate["reason"])
    return context.registry.add_version(pipeline.folder("export"), context.run.id, limit, tags, description)

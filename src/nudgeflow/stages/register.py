"""Registers the export, promoted or not, moves the aliases as the gate said, and publishes the report."""

import sys
import traceback
from collections.abc import Mapping
from importlib.metadata import version as installed_version
from typing import Any

from mlflow.exceptions import MlflowException

from nudgeflow.config.data import DataSettings
from nudgeflow.errors import disk_was_full
from nudgeflow.evaluation.scores import final_scores
from nudgeflow.pipeline.champion import REGISTRY_STATE, ChampionPin
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.reporting import publish_report
from nudgeflow.pipeline.request import ChampionMovedError
from nudgeflow.pipeline.stage import recipe_digest
from nudgeflow.pipeline.store import Manifest
from nudgeflow.redaction import public, redact
from nudgeflow.system.files import read_json, write_json, write_text
from nudgeflow.tracking.lineage import REPRODUCTION, reproduction, training_facts
from nudgeflow.tracking.pages import describe
from nudgeflow.tracking.promotion import set_champion, set_reason
from nudgeflow.tracking.record import numbers_in
from nudgeflow.tracking.registry import ALIAS, CHALLENGER, LINEAGE, Registry, Version
from nudgeflow.tracking.registry_state import LEDGER, read_registry_state
from nudgeflow.tracking.tracker import PARENT_TAG, PREFECT_TAG
from nudgeflow.tracking.version_rows import ROWS, TRAINED_ON
from nudgeflow.workspace.repository import Workspace


def run(context: Context) -> dict[str, Any]:
    registry = context.registry
    gate = read_json(context.inputs["gate"].folder / "gate.json")
    with registry.lock():
        # An attempt that died may have got this far already.
        version = next((each for each in registry.versions() if each.facts["gate_key"] == gate["key"]), None)
        if version is None or not (version.facts.get("settled") or version.is_rolled_back):
            _check_registry_state(context, gate, version)
            version = version or _add_version(context, gate)
            _check_registry_state(context, gate, version)  # the upload takes long, and other machines have other locks
            _apply_verdicts(registry, gate, registry.set_facts(version, begun="true"))
            registry.set_facts(version, settled="true")
    model = {"name": registry.name, "version": version.number, "weights_sha256": version.facts["weights_sha256"]}
    write_json(context.output / "model.json", model)
    _try_to_report(context, version)
    return model


def _check_registry_state(context: Context, gate: dict[str, Any], version: Version | None) -> None:
    """Raises if the registry has changed since the gate decided."""
    registry, then = context.registry, gate[REGISTRY_STATE]
    now = read_registry_state(registry, without=version.number if version else None)
    holds = now == then
    if version and version.facts.get("begun"):  # an earlier attempt made some of the changes itself
        ours = [version.number, *(each["version"] for each in gate["challengers"] if each["decision"] == "promoted")]
        same_champion = now["champion"] == then["champion"] or registry.aliases().get(ALIAS) in ours
        holds = same_champion and all(now[part] == then[part] for part in ("ledger_run", "rolled_back"))
    if not holds:
        if version and version.facts["decision"] != "promoted" and registry.aliases().get(ALIAS) != version.number:
            registry.set_facts(version, decision="superseded")
        _pin(context).remove()
        raise ChampionMovedError("The registry changed after this model was evaluated. Run again to compare.")


def _pin(context: Context) -> ChampionPin:
    return ChampionPin(context.workspace, context.settings, context.inputs["evaluate"].manifest.key_inputs)


def _apply_verdicts(registry: Registry, gate: dict[str, Any], version: Version) -> None:
    if gate["has_obstacle"]:
        return
    champion, verdicts = gate[REGISTRY_STATE]["champion"], {each["version"]: each for each in gate["challengers"]}
    rival = str(champion["version"]) if champion else "base"
    for number in (entry["version"] for entry in gate[REGISTRY_STATE]["challengers"]):
        challenger, verdict = registry.resolve(str(number)), verdicts.get(number)
        if verdict is None:  # it is the same model as the new one, or cannot answer today's prompts
            registry.set_facts(challenger, decision="superseded")
        elif challenger.facts["decision"] != "promoted":
            challenger = set_reason(registry, challenger, verdict["reason"], **_verdict_facts(verdict, rival))
            if verdict["decision"] == "promoted":
                set_champion(registry, challenger)
    if gate["decision"] == "promoted":
        set_champion(registry, version)
    challengers = [number for number, each in (verdicts | {version.number: gate}).items() if each["is_challenger"]]
    registry.set_alias(CHALLENGER, challengers[0] if challengers else None)


def _verdict_facts(verdict: dict[str, Any], rival: str) -> dict[str, str]:
    delta = verdict["overall_delta"]
    return {
        "outcome": verdict["outcome"],
        "judged_against": rival,
        "gain": "" if delta is None else f"{100 * delta:+.1f} over {'v' * rival.isdigit()}{rival}",
        "approval": "awaiting" if verdict["awaiting_approval"] else "",
    }


def _add_version(context: Context, gate: dict[str, Any]) -> Version:
    inputs, export = context.inputs, context.inputs["export"]
    export.verify()
    lineage = _lineage(context)
    write_json(context.output / LINEAGE, lineage)
    write_text(context.output / REPRODUCTION, lineage["reproduce"])
    # With these, later runs need nothing but the registry to check for drift and to judge fairly.
    records = [
        inputs["validate"].folder / "profile.json",
        *(inputs["gate"].folder / n for n in (TRAINED_ON, ROWS, LEDGER)),
    ]
    for path in (context.output / LINEAGE, context.output / REPRODUCTION, *records):
        context.run.attach(path)
    score = inputs["evaluate"].result["holdout"]["models"]["final"]["score"]
    facts = {
        "decision": "kept",  # until it has the alias
        "reason": gate["reason"],
        **_verdict_facts(gate, str(gate["incumbent_version"] or "base")),
        "score": "" if score is None else str(score),
        "gate_key": gate["key"],
        "has_ledger": "true",
        "pin": _pin(context).path.name,
        "model_digest": export.manifest.digest(),
        **{name: export.result[name] for name in ("weights_sha256", "shipped", "precision")},
        **training_facts(lineage),
    }
    # MLflow links a run's metrics of step 0 to the model that the run logs next. Reading the run's id sends them.
    context.run.log_metrics(numbers_in(final_scores(inputs["evaluate"].result)), step=0)
    return context.registry.add_version(export.folder, context.run.id, facts, describe(lineage, gate["reason"]))


def _try_to_report(context: Context, version: Version) -> None:
    """A fault in the report does not undo the registration."""
    try:
        publish_report(context, version)
    except Exception as error:
        if disk_was_full(error) or isinstance(error, MlflowException):
            raise  # these are transient, and a retry finds the version
        print(redact(traceback.format_exc()), file=sys.stderr)
        folder = context.entry.folder.relative_to(context.workspace.root)
        remedy = f"To try again, delete {folder} and run again: that makes no new version."
        context.notes.append(redact(f"The report failed ({type(error).__name__}: {error}). {remedy}"))


def _lineage(context: Context) -> dict[str, Any]:
    """Where the version came from. This stage has no manifest yet, so its own entry is made up here."""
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
    datasets = [_dataset(each, settings.data, finished["validate"]) for each in finished["ingest"].result["datasets"]]
    datasets += (
        [each | {"role": "feedback"} for each in finished["ratings"].result["datasets"]]
        if "ratings" in finished
        else []
    )
    start = finished["start"].result if "start" in finished else None
    lineage = {
        "base_model": {"name": settings.model.name, "fingerprint": models.pop(settings.model.name)},
        "started_from": start if start and "version" in start else None,
        "recipe": recipe_digest(finished["start"].key_inputs) if start else None,
        "shipped": finished["export"].result["shipped"],
        "precision": finished["export"].result["precision"],
        "other_models": [{"name": name, "fingerprint": fingerprint} for name, fingerprint in models.items()],
        "plugins": {path: sha for manifest in manifests for path, sha in manifest.plugin_files.items()},
        "plugin_modules": {name: sha for manifest in manifests for name, sha in manifest.plugin_modules.items()},
        "libraries": {manifest.stage: manifest.key_inputs["libraries"] for manifest in manifests},
        "datasets": datasets,
        "teacher": finished["distil"].result["teacher"] if "distil" in finished else None,
        "taught_by": finished["feedback"].result["taught_by"]
        if finished["export"].result["shipped"] == "feedback"
        else [],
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

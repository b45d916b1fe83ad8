"""Registers the export, promoted or not, moves the aliases as the gate said, and publishes the report."""

import sys
import traceback
from typing import Any

from mlflow.exceptions import MlflowException

from nudgeflow.errors import disk_was_full
from nudgeflow.evaluation.scores import final_scores
from nudgeflow.pipeline.champion import ChampionPin
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.reporting import publish_report, trace
from nudgeflow.pipeline.request import ChampionMovedError
from nudgeflow.redaction import redact
from nudgeflow.system.files import read_json, write_json, write_text
from nudgeflow.tracking.lineage import REPRODUCTION, training_facts
from nudgeflow.tracking.pages import describe
from nudgeflow.tracking.promotion import crown, restate
from nudgeflow.tracking.record import numbers_in
from nudgeflow.tracking.registry import ALIAS, CHALLENGER, LINEAGE, Registry, Version
from nudgeflow.tracking.registry_state import LEDGER, read_registry_state
from nudgeflow.tracking.version_rows import ROWS, TRAINED_ON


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
            _carry_out(registry, gate, registry.note(version, begun="true"))
            registry.note(version, settled="true")
    model = {"name": registry.name, "version": version.number, "weights_sha256": version.facts["weights_sha256"]}
    write_json(context.output / "model.json", model)
    _try_to_report(context, version)
    return model


def _check_registry_state(context: Context, gate: dict[str, Any], version: Version | None) -> None:
    registry, then = context.registry, gate["standing"]
    now = read_registry_state(registry, without=version.number if version else None)
    holds = now == then
    if version and version.facts.get("begun"):  # then some of what has changed is this stage's own doing
        ours = [version.number, *(each["version"] for each in gate["challengers"] if each["decision"] == "promoted")]
        same_champion = now["champion"] == then["champion"] or registry.aliases().get(ALIAS) in ours
        holds = same_champion and all(now[part] == then[part] for part in ("ledger_run", "rolled_back"))
    if not holds:
        if version and version.facts["decision"] != "promoted" and registry.aliases().get(ALIAS) != version.number:
            registry.note(version, decision="superseded")
        _pin(context).remove()
        raise ChampionMovedError("The registry changed after this model was evaluated. Run again to compare.")


def _pin(context: Context) -> ChampionPin:
    return ChampionPin(context.workspace, context.settings, context.inputs["evaluate"].manifest.key_inputs)


def _carry_out(registry: Registry, gate: dict[str, Any], version: Version) -> None:
    if gate["has_obstacle"]:
        return
    champion, verdicts = gate["standing"]["champion"], {each["version"]: each for each in gate["challengers"]}
    rival = str(champion["version"]) if champion else "base"
    for number in (entry["version"] for entry in gate["standing"]["challengers"]):
        challenger, verdict = registry.resolve(str(number)), verdicts.get(number)
        if verdict is None:  # it has the new model's files, or cannot be asked any more
            registry.note(challenger, decision="superseded")
        elif challenger.facts["decision"] != "promoted":
            challenger = restate(registry, challenger, verdict["reason"], **_verdict_facts(verdict, rival))
            if verdict["decision"] == "promoted":
                crown(registry, challenger)
    if gate["decision"] == "promoted":
        crown(registry, version)
    going_on = [number for number, each in (verdicts | {version.number: gate}).items() if each["is_challenger"]]
    registry.set_alias(CHALLENGER, going_on[0] if going_on else None)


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
    lineage = trace(context)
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
    """The version stands whatever goes wrong here."""
    try:
        publish_report(context, version)
    except Exception as error:
        if disk_was_full(error) or isinstance(error, MlflowException):
            raise  # these pass, and a retry finds the version
        print(redact(traceback.format_exc()), file=sys.stderr)
        folder = context.entry.folder.relative_to(context.workspace.root)
        remedy = f"To try again, delete {folder} and run again: that makes no new version."
        context.notes.append(redact(f"The report failed ({type(error).__name__}: {error}). {remedy}"))

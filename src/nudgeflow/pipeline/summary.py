"""What a finished run reports: the value that `--json` prints."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from nudgeflow.config.safeguards import cautions
from nudgeflow.config.settings import Settings
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.store import Manifest
from nudgeflow.report.formats import REPORT
from nudgeflow.system.redaction import without_credentials

if TYPE_CHECKING:
    from nudgeflow.tracking.registry import Registry

VERDICT = ("evaluate", "gate", "register")


class Outcome(TypedDict):
    name: str
    status: Literal["ran", "cached"]
    attempts: int
    seconds: float


def cached_outcome(name: str) -> Outcome:
    return {"name": name, "status": "cached", "attempts": 0, "seconds": 0.0}


def cached_summary(pipeline: Pipeline) -> dict[str, Any] | None:
    """None if a stage has yet to run."""
    if not pipeline.find_all():
        return None
    if _is_reopened(pipeline):
        pipeline.unpin_champion()
        for name in VERDICT:
            del pipeline.finished[name]
        return None
    return summarise_run(pipeline, [cached_outcome(stage.name) for stage in pipeline.stages], None)


def _registry(pipeline: Pipeline) -> "Registry | None":
    """None if the server is away: a run with nothing to do does not wait for it."""
    from nudgeflow.tracking.registry import Registry
    from nudgeflow.tracking.tracker import server_is_away

    workspace = pipeline.workspace
    return None if server_is_away(workspace) else Registry(workspace, pipeline.settings.tracking.model_name)


def _is_reopened(pipeline: Pipeline) -> bool:
    from nudgeflow.tracking.standing import is_reopened

    versions = registry.versions() if (registry := _registry(pipeline)) else []
    own = [each for each in versions if each.number == pipeline.finished["register"].result["version"]]
    return any(is_reopened(each, [other for other in versions if other.is_rolled_back]) for each in own)


def _as_it_stands(pipeline: Pipeline) -> dict[str, Any]:
    """The stages know what the gate said at the time. A person, or a later run, may have decided otherwise since."""
    gate, registry = pipeline.finished["gate"].result, _registry(pipeline)
    number = pipeline.finished["register"].result["version"]
    version = next((each for each in registry.versions() if each.number == number), None) if registry else None
    if registry is None or version is None:
        return {"gate": gate, "aliases": None}
    aliases, is_in = registry.aliases(), version.facts["decision"] == "promoted" and not version.is_rolled_back
    now = {
        "decision": "promoted" if is_in else "kept",
        "awaiting_approval": version.is_awaiting,
        "is_challenger": aliases.get("challenger") == number,
        "reason": "Rolled back. Before that: " * version.is_rolled_back + version.facts["reason"],
    }
    return {"gate": gate | now, "aliases": aliases}


def summarise_run(pipeline: Pipeline, outcomes: Sequence[Outcome], mlflow_run_id: str | None) -> dict[str, Any]:
    finished = pipeline.finished
    stages = []
    for outcome in outcomes:
        manifest = finished[outcome["name"]]
        stored = {"key": manifest.key, "mlflow_run_id": manifest.mlflow_run_id, "result": manifest.result}
        stages.append({**outcome, "path": str(pipeline.folder(manifest.stage)), **stored})
    report = pipeline.folder("register") / REPORT
    return {
        "stages": stages,
        "model": finished["register"].result,
        "shipped": finished["export"].result["shipped"],
        **_as_it_stands(pipeline),
        "evaluation": finished["evaluate"].result,
        "notes": gather_notes(pipeline.settings, finished.values()),
        "report": str(report) if report.exists() else None,
        "mlflow": {"tracking_uri": without_credentials(pipeline.workspace.tracking_uri), "run_id": mlflow_run_id},
    }


def gather_notes(settings: Settings, manifests: Iterable[Manifest]) -> list[str]:
    notes = [] if settings.sft else ["SFT is off."]
    notes += cautions(settings)
    notes += [note for manifest in manifests for note in manifest.notes]
    return list(dict.fromkeys(notes))  # export and evaluate may say the same of validation

"""What a run would compute and why, and what a finished one reports: the value that `--json` prints."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from nudgeflow.config.safeguards import cautions
from nudgeflow.config.settings import Settings
from nudgeflow.pipeline.graph import Stage
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.preflight import check_graders
from nudgeflow.pipeline.store import MANIFEST, CacheEntry, Manifest
from nudgeflow.redaction import without_credentials
from nudgeflow.report.formats import REPORT

if TYPE_CHECKING:
    from nudgeflow.tracking.registry import Registry

VERDICT = ("evaluate", "gate", "register")

SHOWN = 4
CAUSES = {
    "inputs": "the output of {}",
    "settings": "{}",
    "masked": "a setting that is masked",
    "datasets": "data/{}",
    "plugins": "the plugin {}",
    "libraries": "the version of {}",
    "limits": "{}",
    "graders": "which graders are needed",
    "models": "a model's files",
    "code": "nudgeflow's code",
    "standing": "the champion",
    "training": "the training that follows",
    "registry": "the registry",
}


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
    from nudgeflow.tracking.registry_state import is_reopened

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


class Step(TypedDict):
    name: str
    status: Literal["cached", "would run"]
    reason: str


def plan_run(pipeline: Pipeline) -> list[Step]:
    cached_summary(pipeline)  # which reopens a verdict against a champion that was rolled back
    pipeline.finished.clear()
    steps: list[Step] = []
    waiting: list[str] = []
    for stage in pipeline.stages:
        if stale := [name for name in stage.inputs if name in waiting]:
            # Its key is unknown until they have run, but its own settings can be compared now.
            changes = _changes(pipeline, stage, {"settings": stage.settings})
            reason = changes or f"follows {', '.join(stale)}; cached if that gives the same output"
        elif pipeline.find(stage):
            steps.append({"name": stage.name, "status": "cached", "reason": ""})
            continue
        else:
            reason = _why_unfinished(pipeline, stage)
        waiting.append(stage.name)
        steps.append({"name": stage.name, "status": "would run", "reason": reason})
    if "validate" in waiting:
        check_graders(pipeline.workspace, pipeline.settings, pipeline.finished)
    for caution in cautions(pipeline.settings):
        print(caution, file=sys.stderr)
    return steps


def _why_unfinished(pipeline: Pipeline, stage: Stage) -> str:
    if stage.kind == "evaluate" and not pipeline.is_pinned():
        return "this candidate has not been judged"
    key_inputs = pipeline.key_inputs(stage)
    if any(pipeline.entry(stage, key_inputs).work.glob("checkpoints/step-*")):
        return "resumes from its checkpoint"
    return _changes(pipeline, stage, key_inputs) or "its output is missing or incomplete"


def _changes(pipeline: Pipeline, stage: Stage, key_inputs: Mapping[str, Any]) -> str:
    """How the inputs differ from those of the stage's newest output."""
    if (last := _newest(pipeline, stage)) is None:
        return "has never run"
    if passed := last.key_inputs.get("limits"):  # raising one is no cause
        limits = {name: min(limit, stage.limits.get(name, limit)) for name, limit in passed.items()}
        key_inputs = {**key_inputs, "limits": limits}
    causes = [
        CAUSES.get(kind, kind).format(".".join(place))
        for kind, value in key_inputs.items()
        for place in _differences(last.key_inputs.get(kind), value)
    ]
    causes = list(dict.fromkeys(causes))
    more = f" and {len(causes) - SHOWN} more" if len(causes) > SHOWN else ""
    return f"changed: {', '.join(causes[:SHOWN])}{more}" if causes else ""


def _newest(pipeline: Pipeline, stage: Stage) -> Manifest | None:
    files = (pipeline.workspace.state("stages") / stage.slug).glob(f"*/{MANIFEST}")
    newest = max(files, key=lambda path: path.stat().st_mtime, default=None)
    return CacheEntry(pipeline.workspace, stage.name, newest.parent.name).manifest() if newest else None


def _differences(old: Any, new: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), (*place, key))
    elif old != new:
        yield place

"""What a run would compute and why, and what a finished one reports: the value that `--json` prints."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from nudgeflow.config.safeguards import cautions
from nudgeflow.config.settings import Settings
from nudgeflow.pipeline.champion import REGISTRY_STATE, ChampionPin
from nudgeflow.pipeline.duration import describe_duration
from nudgeflow.pipeline.omissions import omissions
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.preflight import check_graders
from nudgeflow.pipeline.stage import Stage
from nudgeflow.pipeline.store import Manifest
from nudgeflow.redaction import without_credentials
from nudgeflow.report.formats import REPORT

if TYPE_CHECKING:
    from nudgeflow.tracking.registry import Version

SHOWN = 4
# How a dry run names each input of a key that has changed.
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
    REGISTRY_STATE: "the champion",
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
    registered = _read_registry(pipeline)
    if _reopen_after_rollback(pipeline, registered):
        return None
    return _summary(pipeline, [cached_outcome(stage.name) for stage in pipeline.stages], None, registered)


def summarise_run(pipeline: Pipeline, outcomes: Sequence[Outcome], mlflow_run_id: str | None) -> dict[str, Any]:
    return _summary(pipeline, outcomes, mlflow_run_id, _read_registry(pipeline))


def reopen_verdict(pipeline: Pipeline) -> None:
    """Have the candidate judged again, against the registry as it is now."""
    ChampionPin(pipeline.workspace, pipeline.settings, pipeline.finished["evaluate"].key_inputs).remove()
    for name in ("evaluate", "gate", "register"):
        pipeline.finished.pop(name, None)


class _Registered(NamedTuple):
    """The run's own version, and the rest of the registry, as they are now."""

    version: "Version"
    versions: list["Version"]
    aliases: dict[str, int]


def _read_registry(pipeline: Pipeline) -> _Registered | None:
    """None if the version is gone, or if the server is away: a run with nothing to do does not wait for it."""
    from nudgeflow.tracking.registry import Registry
    from nudgeflow.tracking.tracker import server_is_away

    if server_is_away(pipeline.workspace):
        return None
    registry = Registry(pipeline.workspace, pipeline.settings.tracking.model_name)
    versions, number = registry.versions(), pipeline.finished["register"].result["version"]
    own = next((each for each in versions if each.number == number), None)
    return _Registered(own, versions, registry.aliases()) if own else None


def _reopen_after_rollback(pipeline: Pipeline, registered: _Registered | None) -> bool:
    """Reopens the verdict if the champion that the run's version lost to has been rolled back. Says whether it did."""
    from nudgeflow.tracking.registry_state import is_reopened

    if registered and is_reopened(registered.version, [each for each in registered.versions if each.is_rolled_back]):
        reopen_verdict(pipeline)
        return True
    return False


def _summary(
    pipeline: Pipeline, outcomes: Sequence[Outcome], mlflow_run_id: str | None, registered: _Registered | None
) -> dict[str, Any]:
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
        "gate": finished["gate"].result | (_present_decision(registered) if registered else {}),
        "aliases": registered.aliases if registered else None,
        "evaluation": finished["evaluate"].result,
        "notes": gather_notes(pipeline.settings, finished.values()) + omissions(pipeline),
        "report": str(report) if report.exists() else None,
        "mlflow": {"tracking_uri": without_credentials(pipeline.workspace.tracking_uri), "run_id": mlflow_run_id},
    }


def _present_decision(registered: _Registered) -> dict[str, Any]:
    """A person, or a later run, may have overruled what the gate said at the time."""
    version = registered.version
    return {
        "decision": "promoted" if version.facts["decision"] == "promoted" and not version.is_rolled_back else "kept",
        "awaiting_approval": version.is_awaiting,
        "is_challenger": registered.aliases.get("challenger") == version.number,
        "reason": "Rolled back. Before that: " * version.is_rolled_back + version.facts["reason"],
    }


def gather_notes(settings: Settings, manifests: Iterable[Manifest]) -> list[str]:
    notes = [] if settings.sft else ["SFT is off."]
    notes += cautions(settings)
    notes += [note for manifest in manifests for note in manifest.notes]
    return list(dict.fromkeys(notes))  # export and evaluate may say the same of validation


def outlook(pipeline: Pipeline) -> list[str]:
    """What to say before the long stages: which rows they will not see, and how long they should take."""
    if "prepare" not in pipeline.finished:
        return []
    probe, waiting = copy(pipeline), list[Stage]()
    probe.finished = dict(pipeline.finished)  # a run in progress must find its stages itself, and in order
    for stage in pipeline.stages:
        is_stale = any(each.name in stage.inputs for each in waiting)
        if is_stale or not (stage.name in probe.finished or probe.find(stage)):
            waiting.append(stage)
    duration = describe_duration(pipeline, waiting)
    return [*pipeline.finished["prepare"].notes, *omissions(pipeline), *([duration] if duration else [])]


class Step(TypedDict):
    name: str
    status: Literal["cached", "would run"]
    reason: str


def plan_run(pipeline: Pipeline) -> list[Step]:
    if pipeline.find_all():
        _reopen_after_rollback(pipeline, _read_registry(pipeline))
    steps: list[Step] = []
    waiting: list[str] = []
    for stage in pipeline.stages:
        if stale := [name for name in stage.inputs if name in waiting]:
            # Its key is unknown until they have run, but its own settings can be compared now.
            changes = _changes(pipeline, stage, {"settings": stage.settings})
            reason = changes or f"follows {', '.join(stale)}; cached if that gives the same output"
        elif stage.name in pipeline.finished or pipeline.find(stage):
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
    key_inputs = pipeline.key_inputs(stage)
    if REGISTRY_STATE in key_inputs and key_inputs[REGISTRY_STATE] is None:
        return "this candidate has not been judged"
    if any(pipeline.entry(stage, key_inputs).work.glob("checkpoints/step-*")):
        return "resumes from its checkpoint"
    return _changes(pipeline, stage, key_inputs) or "its output is missing or incomplete"


def _changes(pipeline: Pipeline, stage: Stage, key_inputs: Mapping[str, Any]) -> str:
    """How the inputs differ from those of the stage's newest output."""
    if (last := pipeline.newest(stage)) is None:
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


def _differences(old: Any, new: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), (*place, key))
    elif old != new:
        yield place

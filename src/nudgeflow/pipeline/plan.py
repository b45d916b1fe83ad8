"""What a run would compute, and why, without computing it."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypedDict

from nudgeflow.config.safeguards import cautions
from nudgeflow.pipeline.graph import Stage
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.preflight import check_graders
from nudgeflow.pipeline.store import MANIFEST, CacheEntry, Manifest
from nudgeflow.pipeline.summary import cached_summary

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
    ingredients = pipeline.ingredients(stage)
    if any(pipeline.entry(stage, ingredients).work.glob("checkpoints/step-*")):
        return "resumes from its checkpoint"
    return _changes(pipeline, stage, ingredients) or "its output is missing or incomplete"


def _changes(pipeline: Pipeline, stage: Stage, ingredients: Mapping[str, Any]) -> str:
    """How the ingredients differ from those of the stage's newest output."""
    if (last := _newest(pipeline, stage)) is None:
        return "has never run"
    if passed := last.ingredients.get("limits"):  # raising one is no cause
        limits = {name: min(limit, stage.limits.get(name, limit)) for name, limit in passed.items()}
        ingredients = {**ingredients, "limits": limits}
    causes = [
        CAUSES.get(kind, kind).format(".".join(place))
        for kind, value in ingredients.items()
        for place in _differences(last.ingredients.get(kind), value)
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

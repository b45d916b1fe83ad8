"""What a finished run reports: the value that `--json` prints."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypedDict

from nudgeflow.config.safeguards import cautions
from nudgeflow.config.settings import Settings
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.store import Manifest
from nudgeflow.report.formats import REPORT
from nudgeflow.system.redaction import without_credentials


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
    return summarise_run(pipeline, [cached_outcome(stage.name) for stage in pipeline.stages], None)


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
        "gate": finished["gate"].result,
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

"""What a finished run reports: the value that `--json` prints."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from nudgeflow.stages.pipeline import Pipeline
from nudgeflow.workspace import without_credentials


class Outcome(TypedDict):
    name: str
    status: Literal["ran", "cached"]
    attempts: int
    seconds: float


def cached_outcome(name: str) -> Outcome:
    return {"name": name, "status": "cached", "attempts": 0, "seconds": 0.0}


def summarise_run(pipeline: Pipeline, outcomes: Sequence[Outcome], mlflow_run_id: str | None) -> dict[str, Any]:
    finished = pipeline.finished
    stages = []
    for outcome in outcomes:
        manifest = finished[outcome["name"]]
        stored = {"key": manifest.key, "mlflow_run_id": manifest.mlflow_run_id, "result": manifest.result}
        stages.append({**outcome, "path": str(pipeline.folder(manifest.stage)), **stored})
    notes = [] if pipeline.settings.sft else ["SFT is off, so RL started from the base model."]
    return {
        "stages": stages,
        "model": finished["register"].result,
        "gate": finished["gate"].result,
        "evaluation": finished["evaluate"].result,
        "notes": notes + [note for manifest in finished.values() for note in manifest.notes],
        "mlflow": {"tracking_uri": without_credentials(pipeline.workspace.tracking_uri), "run_id": mlflow_run_id},
    }

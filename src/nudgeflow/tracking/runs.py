"""MLflow runs: a parent for the pipeline, and a child for each stage."""

import json
import math
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param
from mlflow.exceptions import MlflowException

from nudgeflow.errors import InputError
from nudgeflow.files import write_text
from nudgeflow.workspace import Workspace, without_credentials

PARENT_TAG = "mlflow.parentRunId"
PREFECT_TAG = "prefect.flow_run_id"
NOTE_TAG = "mlflow.note.content"
FLUSH_SECONDS = 10
MAX_DIGEST = 36  # MLflow's limits
MAX_PARAM = 6000


class Tracker:
    """The experiment of one registered model."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace = workspace
        self.name = name
        with workspace.lock("mlflow-setup"):
            self.client = MlflowClient(workspace.tracking_uri)
            self.experiment_id = self._experiment()

    def start(self, name: str, tags: Mapping[str, str]) -> str:
        return str(self.client.create_run(self.experiment_id, run_name=name, tags=dict(tags)).info.run_id)

    def finish(self, run_id: str, status: str) -> None:
        """End a parent run, and any child whose process died before it could."""
        running = f"tags.`{PARENT_TAG}` = '{run_id}' and attributes.status = 'RUNNING'"
        for child in self.client.search_runs([self.experiment_id], running):
            self.client.set_terminated(child.info.run_id, "KILLED")
        self.client.set_terminated(run_id, status)

    def log_params(self, run_id: str, settings: Mapping[str, Any]) -> None:
        params = [Param(key, without_credentials(str(value))[:MAX_PARAM]) for key, value in _flatten(settings, ".")]
        self.client.log_batch(run_id, params=params)

    def log_totals(self, run_id: str, metrics: Mapping[str, float]) -> None:
        self.client.log_batch(run_id, [Metric(key, value, _now(), 0) for key, value in metrics.items()])

    def log_datasets(self, run_id: str, datasets: Sequence[Mapping[str, Any]]) -> None:
        inputs = []
        for dataset in datasets:
            digest = (dataset["dvc_hash"] or dataset["revision"])[:MAX_DIGEST]
            source = "local" if dataset["dvc_hash"] else "remote"
            inputs.append(DatasetInput(Dataset(dataset["name"], digest, source, json.dumps(dataset))))
        self.client.log_inputs(run_id, inputs)

    def _experiment(self) -> str:
        experiment = self.client.get_experiment_by_name(self.name)
        if experiment is None:
            # A server has its own artifact store. Otherwise MLflow would choose ./mlruns.
            served = self.workspace.tracking_uri.startswith(("http", "databricks"))
            location = None if served else self.workspace.state("mlflow", "artifacts", self.name).as_uri()
            return str(self.client.create_experiment(self.name, location))
        if experiment.lifecycle_stage != "active":
            raise InputError(f"MLflow's experiment {self.name!r} is deleted. Restore it or set tracking.model_name.")
        return str(experiment.experiment_id)


class StageRun:
    """One run across all of a stage's attempts.

    Each point goes to a journal at once and to MLflow in batches. A later attempt sends the journal again, which
    MLflow deduplicates, and drops the points that it repeats, so a curve has neither gaps nor doubles.
    """

    def __init__(self, tracker: Tracker, name: str, tags: Mapping[str, str], folder: Path) -> None:
        self.tracker = tracker
        self.tags = tags
        self._journal = folder / "metrics.jsonl"
        self._unsent = list(_read_journal(self._journal))
        self._logged = {(point.key, point.step) for point in self._unsent}
        self._flushed = time.monotonic()
        self.id = self._resume(folder / "run-id") or tracker.start(name, tags)
        write_text(folder / "run-id", self.id)

    def __enter__(self) -> "StageRun":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self._close("FINISHED")
            return
        with suppress(Exception):  # a failure to record a failure must not hide it
            self.tracker.client.set_tag(self.id, NOTE_TAG, str(error)[:MAX_PARAM])
            self._close("FAILED" if isinstance(error, Exception) else "KILLED")

    @property
    def has_curves(self) -> bool:
        return any(step for _, step in self._logged)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        points = [(_safe(key), float(value), _now(), step) for key, value in metrics.items()]
        points = [point for point in points if (point[0], step) not in self._logged]
        with self._journal.open("a") as journal:
            journal.write("\n" + json.dumps(points))  # a kill may have cut the line before short
        self._logged.update((point[0], step) for point in points)
        self._unsent += [Metric(*point) for point in points]
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            try:
                self._flush()
            except MlflowException as error:
                print(f"MLflow did not take the metrics, which will be sent later: {error}", file=sys.stderr)

    def attach(self, path: Path) -> None:
        if path.is_dir():
            self.tracker.client.log_artifacts(self.id, str(path), path.name)
        elif path.exists():
            self.tracker.client.log_artifact(self.id, str(path))

    def _close(self, status: str) -> None:
        self._flush()
        self.tracker.client.set_terminated(self.id, status)

    def _flush(self) -> None:
        try:
            self.tracker.client.log_batch(self.id, self._unsent)
            self._unsent = []
        finally:
            self._flushed = time.monotonic()

    def _resume(self, marker: Path) -> str | None:
        if not marker.exists():
            return None
        run_id, client = marker.read_text(), self.tracker.client
        if not client.search_runs([self.tracker.experiment_id], f"attributes.run_id = '{run_id}'"):
            return None
        client.update_run(run_id, status="RUNNING")
        for key, value in {**self.tags, NOTE_TAG: ""}.items():
            client.set_tag(run_id, key, value)
        return run_id


def run_link(experiment_id: str, run_id: str) -> str:
    """An address within the MLflow UI, for Markdown that it shows."""
    return f"#/experiments/{experiment_id}/runs/{run_id}"


def numbers_in(result: Mapping[str, Any]) -> dict[str, float]:
    leaves = dict(_flatten(result, "/"))
    for key in [key for key, value in leaves.items() if key.endswith("interval") and isinstance(value, list)]:
        leaves[f"{key}_low"], leaves[f"{key}_high"] = leaves[key]
    return {
        key: float(value) for key, value in leaves.items() if isinstance(value, int | float) and math.isfinite(value)
    }


def _flatten(value: Any, separator: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flatten(inner, separator, f"{prefix}{key}{separator}")
    else:
        yield _safe(prefix[:-1]), value


def _safe(key: str) -> str:
    return re.sub(r"[^\w./ -]", "_", key.replace("@", "_at_"))[:250]


def _now() -> int:
    return int(time.time() * 1000)


def _read_journal(path: Path) -> Iterator[Metric]:
    for line in path.read_text().splitlines() if path.exists() else []:
        with suppress(json.JSONDecodeError):
            yield from (Metric(*point) for point in json.loads(line))

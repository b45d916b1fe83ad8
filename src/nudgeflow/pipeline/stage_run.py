"""A stage's run in MLflow, which is the same across all its attempts."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from nudgeflow.pipeline.store import MANIFEST, CacheEntry, Manifest
from nudgeflow.system.files import flush, write_json, write_text
from nudgeflow.system.redaction import redact
from nudgeflow.tracking.delivery import BackgroundSender, Delivery
from nudgeflow.tracking.record import MAX_TEXT, Point, Record, as_params, as_points, new_token, status_after
from nudgeflow.tracking.tracker import NOTE_TAG, PARENT_TAG, PARENT_TOKEN_TAG, Tracker


class StageRun:
    """Each point goes to a journal at once, and to MLflow in the background.

    A later attempt sends what MLflow lacks of the journal, and drops the points that it repeats. So a curve has
    neither gaps nor doubles. Reading `tracker` or `id` waits for MLflow, and so does every `attach` after that.
    """

    def __init__(
        self,
        entry: CacheEntry,
        experiment: str,
        tags: Mapping[str, str],
        settings: Mapping[str, Any],
        is_deferred: bool = False,
    ) -> None:
        """A deferred run is kept in the manifest, as if MLflow had been away."""
        self._is_deferred = is_deferred
        self._workspace, self._experiment, self._output = entry.workspace, experiment, entry.output
        self._journal = entry.work / "metrics.jsonl"
        self.record = Record(name=entry.stage, tags=dict(tags), params=as_params(settings))
        self._continue(entry.work / "run-token")
        self._logged = {(key, step) for key, _, _, step in self.record.points}
        self._delivery = Delivery(self.record, self._output)
        self._tracker: Tracker | None = None
        self._waits = False
        self._sender = BackgroundSender(self._workspace, entry.stage, self._send)
        self.stored: dict[str, Any] = {}  # when it has ended, the fields of the manifest that say where the run is

    def __enter__(self) -> "StageRun":
        self._sender.catch_up()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self.record.tags = self.record.tags | {NOTE_TAG: redact(str(error))[:MAX_TEXT]}
        self.record.end(status_after(error))
        arrived = self._sender.catch_up() and not self._is_deferred
        self._sender.close()
        self.stored = {
            "mlflow_run_id": self._delivery.run_id or "",
            "mlflow_experiment_id": self._tracker.experiment_id if self._tracker else "",
            "parent_run_id": self._delivery.tags.get(PARENT_TAG),
            "unsent": None if arrived else self.record,
        }

    @property
    def tags(self) -> Mapping[str, str]:
        return self._delivery.tags | self.record.tags

    @property
    def tracker(self) -> Tracker:
        self._waits = True
        return self._connect()

    @property
    def id(self) -> str:
        return self._delivery.send(self.tracker)

    @property
    def has_curves(self) -> bool:
        return any(step for _, step in self._logged)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        points = [point for point in as_points(metrics, step) if (point[0], step) not in self._logged]
        with self._journal.open("a") as journal:
            journal.write("\n" + json.dumps(points))  # a kill may have cut the line before short
        flush(self._journal)  # a checkpoint of this step may follow, after which it is never reported again
        self._logged.update((point[0], step) for point in points)
        self.record.points.extend(points)

    def attach(self, path: Path) -> None:
        if self._waits or not path.is_relative_to(self._output):  # only the output is sure to be there later
            self.tracker.log_path(self.id, path)
        else:
            self.record.files.append(path.relative_to(self._output).as_posix())

    def _continue(self, marker: Path) -> None:
        if marker.exists():
            self.record.tags[NOTE_TAG] = ""  # why the attempt before failed
        else:
            write_text(marker, new_token())
        self.record.token = marker.read_text()
        self.record.points.extend(_read_journal(self._journal))

    def _connect(self) -> Tracker:
        self._tracker = self._tracker or Tracker(self._workspace, self._experiment)
        return self._tracker

    def _send(self) -> None:
        if not self._is_deferred:
            self._delivery.send(self._connect())


def deliver_late(tracker: Tracker, manifest: Manifest, adopter: Mapping[str, str] | None = None) -> None:
    """Send what MLflow missed of a finished stage, and note the run in its manifest.

    A run that has no parent gets the tags of `adopter`.
    """
    if manifest.unsent is None:
        return
    if adopter and PARENT_TOKEN_TAG not in manifest.unsent.tags:
        manifest.unsent.tags = {**adopter, **manifest.unsent.tags}
        manifest.parent_token = adopter[PARENT_TOKEN_TAG]
    folder = CacheEntry(tracker.workspace, manifest.stage, manifest.key).folder
    delivery = Delivery(manifest.unsent, folder)
    with tracker.workspace.lock("mlflow-late"):  # two runs that share the stage would make a run each
        manifest.mlflow_run_id, manifest.mlflow_experiment_id = delivery.send(tracker), tracker.experiment_id
        manifest.parent_run_id, manifest.unsent = delivery.tags.get(PARENT_TAG), None
        if folder.exists():
            write_json(folder / MANIFEST, manifest.model_dump())


def _read_journal(path: Path) -> Iterator[Point]:
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            yield from map(tuple, json.loads(line))

"""The runs in MLflow: a parent for one pass through the pipeline, and one for each stage across all its attempts."""

import json
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from math import isfinite
from pathlib import Path
from types import TracebackType
from typing import Any

from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.store import MANIFEST, CacheEntry, Manifest
from nudgeflow.redaction import redact, without_credentials
from nudgeflow.system.files import flush, write_json, write_text
from nudgeflow.tracking.record import (
    MAX_TEXT,
    Point,
    Record,
    as_params,
    as_points,
    new_token,
    now,
    status_after,
)
from nudgeflow.tracking.tracker import (
    NOTE_TAG,
    PARENT_TAG,
    PARENT_TOKEN_TAG,
    PREFECT_TAG,
    BackgroundSender,
    Delivery,
    Tracker,
    run_link,
)

NAME_TAG = "mlflow.runName"
CLOSING_SECONDS = 120  # the wait for MLflow at the end of a run, when it delays no stage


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
        """A deferred run is not sent. It is kept in the manifest, like one that ends during an outage."""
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

    def curve(self, metric: str) -> list[tuple[int, float]]:
        """Its steps and finite values, over all attempts."""
        return sorted((step, value) for key, value, _, step in self.record.points if key == metric and isfinite(value))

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
            self.record.tags[NOTE_TAG] = ""  # clears the error of the attempt before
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
    """Send what MLflow missed of a finished stage, and record the run's id in its manifest.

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


class PipelineRun:
    """Only `deliver` and `tracker` wait for MLflow. The rest is sent in the background."""

    def __init__(self, pipeline: Pipeline, record: Record) -> None:
        self._pipeline, self._record = pipeline, record
        self._delivery = Delivery(record)
        self._included: deque[tuple[Manifest, int]] = deque()  # not sent yet, each with its time
        self._sending = threading.Lock()
        self.sender = BackgroundSender(pipeline.workspace, "run", self.deliver)

    @cached_property
    def tracker(self) -> Tracker:
        return Tracker(self._pipeline.workspace, self._pipeline.settings.tracking.model_name)

    @property
    def id(self) -> str | None:
        """None until MLflow has been reached."""
        return self._delivery.run_id

    @property
    def child_tags(self) -> dict[str, str]:
        inherited = {key: value for key, value in self._record.tags.items() if key not in (PARENT_TAG, NAME_TAG)}
        return inherited | {PARENT_TOKEN_TAG: self._record.token} | ({PARENT_TAG: self.id} if self.id else {})

    def made(self, manifest: Manifest) -> bool:
        """Whether one of this run's own stages computed the output."""
        return manifest.parent_token == self._record.token

    def include(self, manifest: Manifest) -> None:
        """Add a finished stage: send what MLflow missed of it, and link to it if another run made it."""
        self._included.append((manifest, now()))
        self.sender.prompt()

    def deliver(self) -> str:
        """Bring MLflow up to date with this run and its stages, and return the run's id."""
        with self._sending:
            ended = self._record.status != "RUNNING"
            run_id = self._delivery.send(self.tracker)
            while self._included:
                manifest, when = self._included[0]
                deliver_late(self.tracker, manifest, self.child_tags)
                if not self.made(manifest):
                    Delivery(self._link(manifest, when)).send(self.tracker)
                self._included.popleft()
            if ended:
                self.tracker.settle_children(self._record.token, run_id)
            for path in _unsent(self._pipeline).glob("*.json"):
                self._deliver_abandoned(path)
            return run_id

    def end(self, status: str) -> None:
        finished, record = self._pipeline.finished, self._record
        record.datasets.extend(self._pipeline.datasets)
        record.points.extend(as_points(_headline(finished)))
        for name, manifest in finished.items():
            prefix = name.replace(":", "-")
            record.points.extend(as_points({f"{prefix}/{key}": value for key, value in manifest.metrics.items()}))
        if "register" in finished:
            version, gate = finished["register"].result["version"], finished["gate"].result
            verdict = "promoted" if gate["decision"] == "promoted" else gate["outcome"]
            name = f"v{version} {'awaits approval' if gate.get('awaiting_approval') else verdict}"
            record.tags = record.tags | {"nudgeflow.version": str(version), NOTE_TAG: gate["reason"], NAME_TAG: name}
        record.end(status)

    def _link(self, manifest: Manifest, when: int) -> Record:
        """A child run that points to the one which made the stage's output."""
        link = run_link(manifest.mlflow_experiment_id, manifest.mlflow_run_id)
        tags = self.child_tags | {
            "nudgeflow.stage": manifest.stage,
            "nudgeflow.key": manifest.key,
            "nudgeflow.cached_from": manifest.mlflow_run_id,
            NOTE_TAG: f"Cached: [this run]({link}) computed it, and has its curves and files.",
        }
        token, points = f"{self._record.token}-{manifest.key}", as_points(manifest.metrics)
        return Record(
            token=token, name=manifest.stage, tags=tags, points=points, started=when, ended=when, status="FINISHED"
        )

    def _deliver_abandoned(self, path: Path) -> None:
        """The record of an earlier run that was killed, or that ended during an outage."""
        with suppress(TimeoutError, FileNotFoundError), self._pipeline.workspace.lock(path.stem).acquire(timeout=0):
            record = Record.model_validate_json(path.read_bytes())
            self.tracker.settle_children(record.token, Delivery(record).send(self.tracker))
            path.unlink()


@contextmanager
def pipeline_run(
    pipeline: Pipeline,
    name: str,
    prefect_id: str,
    tags: Mapping[str, str] | None = None,
    params: Mapping[str, Any] | None = None,
) -> Iterator[PipelineRun]:
    """`tags` and `params` add to the usual ones. Another run's `child_tags` make this one its child."""
    settings = pipeline.settings.model_dump(mode="json") | dict(params or {})
    record = Record(name=name, tags=_tags(pipeline, prefect_id) | dict(tags or {}), params=as_params(settings))
    path = _unsent(pipeline) / f"{record.token}.json"
    run = PipelineRun(pipeline, record)
    with closing(run.sender), pipeline.workspace.lock(path.stem):
        write_text(path, record.model_copy(update={"status": "KILLED"}).model_dump_json())  # until it ends
        run.sender.catch_up()
        failure = None
        try:
            yield run
        except BaseException as error:
            failure = error
            raise
        finally:
            run.end(status_after(failure))
            with suppress(OSError):  # a failure to record the end must not hide it
                write_text(path, record.model_dump_json())
            if run.sender.catch_up(CLOSING_SECONDS):
                path.unlink(missing_ok=True)


def _headline(finished: Mapping[str, Manifest]) -> dict[str, float]:
    """The new model's score on holdout. It is logged first, so that MLflow's page lists it first."""
    if "evaluate" not in finished:
        return {}
    final = finished["evaluate"].result["holdout"]["models"]["final"]
    figures = {"score": final["score"], "reward": final.get("mean_reward")}
    return {name: value for name, value in figures.items() if value is not None}


def _unsent(pipeline: Pipeline) -> Path:
    return pipeline.workspace.state("unsent", pipeline.settings.tracking.model_name)


def _tags(pipeline: Pipeline, prefect_id: str) -> dict[str, str]:
    tags = {PREFECT_TAG: prefect_id, "mlflow.source.name": "nudgeflow run"}
    # Only the flow knows where Prefect's pages are: a stage's container may not.
    if ui := os.environ.get("PREFECT_UI_URL") or os.environ.get("PREFECT_API_URL", "").rstrip("/").removesuffix("/api"):
        tags["prefect.flow_run_url"] = f"{without_credentials(ui).rstrip('/')}/runs/flow-run/{prefect_id}"
    if commit := pipeline.workspace.git("rev-parse", "HEAD"):
        tags["mlflow.source.git.commit"] = commit
        tags["nudgeflow.git_dirty"] = str(bool(pipeline.workspace.git("status", "--porcelain"))).lower()
    return tags

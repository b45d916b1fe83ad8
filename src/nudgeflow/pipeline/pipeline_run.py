"""The parent run, which stands for one pass through the pipeline."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.stage_run import deliver_late
from nudgeflow.pipeline.store import Manifest
from nudgeflow.system.files import write_text
from nudgeflow.system.redaction import without_credentials
from nudgeflow.tracking.dataset_inputs import as_datasets
from nudgeflow.tracking.delivery import BackgroundSender, Delivery
from nudgeflow.tracking.record import Record, as_params, as_points, now, status_after
from nudgeflow.tracking.tracker import NOTE_TAG, PARENT_TAG, PARENT_TOKEN_TAG, PREFECT_TAG, Tracker, run_link

NAME_TAG = "mlflow.runName"
CLOSING_SECONDS = 120  # no work is left to hold up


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
        """Take in a finished stage: send what MLflow missed of it, and link to it if another run made it."""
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
        if "ingest" in finished:
            record.datasets.extend(as_datasets(finished["ingest"].result))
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
        write_text(path, record.model_copy(update={"status": "KILLED"}).model_dump_json())  # unless we get to say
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
    """The new model's on holdout. MLflow's page lists metrics in the order that they were logged."""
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

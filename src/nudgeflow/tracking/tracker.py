"""The calls to MLflow that runs are made of, and their delivery in the background, so no outage holds up work."""

import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from nudgeflow.errors import InputError
from nudgeflow.redaction import redact
from nudgeflow.system.files import digest_value, rename_durably
from nudgeflow.tracking.record import Record, as_points
from nudgeflow.workspace.repository import Workspace

MAX_DIGEST = 36  # MLflow's limit
SHORT_HASH = 8

PARENT_TAG = "mlflow.parentRunId"
PREFECT_TAG = "prefect.flow_run_id"
NOTE_TAG = "mlflow.note.content"
TOKEN_TAG = "nudgeflow.token"
PARENT_TOKEN_TAG = "nudgeflow.parent_token"  # known even while the parent has no id yet
TRAINING_EXPERIMENT = {"mlflow.experimentKind": "custom_model_development"}  # so the UI opens on runs, not traces
PROBE_SECONDS = 3
SQLITE = "sqlite:///"

ROUND_SECONDS = 10
PATIENCE_SECONDS = 15  # the wait for a server that stops answering in the middle of a round


def dataset_input(dataset: Mapping[str, Any]) -> DatasetInput:
    details = dataset.get("details", {})
    kind, source = _source({name: value for name, value in dataset.items() if name != "details"}, details)
    # MLflow keeps the first description of a name and digest, and one revision of a repository has many paths.
    place = digest_value([dataset["uri"], details.get("path")])[:SHORT_HASH]
    digest = dataset["dvc_hash"] or f"{dataset['revision'][: MAX_DIGEST - SHORT_HASH - 1]}-{place}"
    shown = {"schema": _schema(details), "profile": _profile(details)} if details else {}
    return DatasetInput(Dataset(dataset["name"], digest[:MAX_DIGEST], kind, json.dumps(source), **shown))


def _source(dataset: dict[str, Any], details: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Of the types that `mlflow.data.get_source` knows, only `code` can stand for a generator or a DVC repository."""
    if dataset["dvc_hash"]:
        return "local", dataset
    if details.get("hub"):
        return "hugging_face", dataset | {"path": details["hub"], "data_files": details["path"]}
    return "code", dataset | {"tags": dataset | {"path": details.get("path")}}


def _schema(details: Mapping[str, Any]) -> str:
    columns = [{"name": name, "type": kind, "required": False} for name, kind in details["columns"].items()]
    return json.dumps({"mlflow_colspec": columns})


def _profile(details: Mapping[str, Any]) -> str:
    """MLflow shows a line for each entry. It turns the underscores of a key into spaces, so no name is a key."""
    files = (f"{file} ({rows} rows)" for file, rows in details["rows_by_file"].items())
    lines = {f"file {number}": file for number, file in enumerate(files, 1)}
    return json.dumps({"rows": details["rows"], "files": details["files"]} | lines)


class Tracker:
    """The experiment of one registered model. In an outage, each call blocks for minutes while MLflow retries."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace = workspace
        self.name = name
        uri = workspace.tracking_uri
        if uri.startswith(SQLITE):
            with workspace.lock("mlflow-setup"):
                _create_database(Path(uri.removeprefix(SQLITE)))
        self.client = MlflowClient(uri)
        self.experiment_id = self._experiment()

    def find(self, token: str) -> Run | None:
        return next(iter(self.client.search_runs([self.experiment_id], f"tags.`{TOKEN_TAG}` = '{token}'")), None)

    def start(self, record: Record) -> str:
        tags = {TOKEN_TAG: record.token}
        return str(self.client.create_run(self.experiment_id, record.started, tags, record.name).info.run_id)

    def parent_tag(self, tags: Mapping[str, str]) -> dict[str, str]:
        """For a run that began while its parent could not reach MLflow."""
        if PARENT_TAG in tags or PARENT_TOKEN_TAG not in tags:
            return {}
        parent = self.find(tags[PARENT_TOKEN_TAG])
        return {PARENT_TAG: parent.info.run_id} if parent else {}

    def logged_steps(self, run: Run) -> set[tuple[str, int]]:
        histories = (self.client.get_metric_history(run.info.run_id, key) for key in run.data.metrics)
        return {(point.key, point.step) for history in histories for point in history}

    def settle_children(self, token: str, run_id: str) -> None:
        """End the children whose processes died before they could, and adopt those that reached MLflow first."""
        for child in self.client.search_runs([self.experiment_id], f"tags.`{PARENT_TOKEN_TAG}` = '{token}'"):
            if child.data.tags.get(PARENT_TAG) != run_id:
                self.client.set_tag(child.info.run_id, PARENT_TAG, run_id)
            if child.info.status == "RUNNING":
                self.client.set_terminated(child.info.run_id, "KILLED")

    def log_totals(self, run_id: str, metrics: Mapping[str, float]) -> None:
        self.client.log_batch(run_id, [Metric(*point) for point in as_points(metrics)])

    def log_datasets(self, run_id: str, datasets: Sequence[Mapping[str, Any]]) -> None:
        self.client.log_inputs(run_id, [dataset_input(dataset) for dataset in datasets])

    def log_path(self, run_id: str, path: Path) -> None:
        if path.is_dir():
            self.client.log_artifacts(run_id, str(path), path.name)
        elif path.exists():
            self.client.log_artifact(run_id, str(path))

    def _experiment(self) -> str:
        experiment = self.client.get_experiment_by_name(self.name)
        if experiment is None:
            # A server has its own artifact store. Otherwise MLflow would choose ./mlruns.
            served = self.workspace.tracking_uri.startswith(("http", "databricks"))
            location = None if served else self.workspace.state("mlflow", "artifacts", self.name).as_uri()
            try:
                return str(self.client.create_experiment(self.name, location, TRAINING_EXPERIMENT))
            except MlflowException:  # another run may have been quicker
                if (experiment := self.client.get_experiment_by_name(self.name)) is None:
                    raise
        if experiment.lifecycle_stage != "active":
            raise InputError(f"MLflow's experiment {self.name!r} is deleted. Restore it or set tracking.model_name.")
        return str(experiment.experiment_id)


def run_link(experiment_id: str, run_id: str) -> str:
    """An address within the MLflow UI, for Markdown that it shows."""
    return f"#/experiments/{experiment_id}/runs/{run_id}"


def server_is_away(workspace: Workspace) -> bool:
    """Answers within seconds, where any other call would retry for minutes."""
    if not workspace.tracking_uri.startswith("http"):
        return False
    try:
        server = get_default_host_creds(workspace.tracking_uri)
        http_request(server, "/health", "GET", max_retries=0, timeout=PROBE_SECONDS)
    except MlflowException:
        return True
    return False


def _create_database(path: Path) -> None:
    """MLflow makes its tables in many transactions, and cannot use a file in which it was interrupted."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            MlflowClient(f"{SQLITE}{scratch}/draft.db")
            rename_durably(Path(scratch, "draft.db"), path)


class Delivery:
    """Brings one run up to date with its record. It may fail at any point, and be repeated by any process."""

    def __init__(self, record: Record, folder: Path = Path()) -> None:
        """The record's files are in `folder`."""
        self.record, self.folder = record, folder
        self.run_id: str | None = None
        self.tags: dict[str, str] = {}  # as sent
        self._logged: set[tuple[str, int]] = set()  # by earlier attempts, whose journal may be lost
        self._points = self._files = self._datasets = 0  # how many are sent
        self._status = "RUNNING"
        self._sending = threading.Lock()

    def send(self, tracker: Tracker) -> str:
        with self._sending:
            status = self.record.status  # read first: all that came before it is then sent before it
            run_id = self.run_id = self.run_id or self._open(tracker)
            self._send_fields(tracker, run_id)
            self._send_inputs_and_files(tracker, run_id)
            if status != self._status:
                tracker.client.set_terminated(run_id, status, self.record.ended)
                self._status = status
            return run_id

    def _open(self, tracker: Tracker) -> str:
        if (run := tracker.find(self.record.token)) is None:
            return tracker.start(self.record)
        self._logged = tracker.logged_steps(run)
        tracker.client.update_run(run.info.run_id, status="RUNNING")
        return str(run.info.run_id)

    def _send_fields(self, tracker: Tracker, run_id: str) -> None:
        record, tags, params = self.record, self.record.tags, []
        if not self.tags:
            params = [Param(*param) for param in record.params.items()]
            tags = tags | tracker.parent_tag(tags)
        changed = [RunTag(key, value) for key, value in tags.items() if self.tags.get(key) != value]
        points = record.points[self._points :]
        # If this fails halfway, MLflow will drop the points that it gets again, as they are equal in every field.
        metrics = [Metric(*point) for point in points if (point[0], point[3]) not in self._logged]
        tracker.client.log_batch(run_id, metrics, params, changed)
        self.tags, self._points = self.tags | tags, self._points + len(points)

    def _send_inputs_and_files(self, tracker: Tracker, run_id: str) -> None:
        if datasets := self.record.datasets[self._datasets :]:
            tracker.log_datasets(run_id, datasets)
            self._datasets += len(datasets)
        for name in self.record.files[self._files :]:
            tracker.log_path(run_id, self.folder / name)
            self._files += 1


class BackgroundSender:
    """A thread that calls `send` every few seconds, and when asked to."""

    def __init__(self, workspace: Workspace, name: str, send: Callable[[], object]) -> None:
        self._workspace, self._name, self._send = workspace, name, send
        self._requests: SimpleQueue[Future[None] | None] = SimpleQueue()
        self._busy_since: float | None = None
        self._failing = False
        threading.Thread(target=self._work, daemon=True).start()

    def prompt(self) -> Future[None]:
        self._requests.put(request := Future[None]())
        return request

    def catch_up(self, seconds: float = PATIENCE_SECONDS) -> bool:
        """Whether everything so far has arrived. The time that a round has been stuck counts against the wait."""
        busy_since = self._busy_since
        left = seconds - (time.monotonic() - busy_since if busy_since else 0)
        try:
            self.prompt().result(None if self._workspace.tracking_uri.startswith(SQLITE) else max(left, 0))
        except InputError:
            raise
        except Exception:
            return False
        return True

    def close(self) -> None:
        self._requests.put(None)

    def _work(self) -> None:
        while (request := self._next()) is not None:
            self._busy_since = time.monotonic()
            error = self._round()
            self._busy_since = None
            if error:
                request.set_exception(error)
            else:
                request.set_result(None)

    def _next(self) -> Future[None] | None:
        with suppress(Empty):
            return self._requests.get(timeout=ROUND_SECONDS)
        return Future()

    def _round(self) -> Exception | None:
        try:
            if server_is_away(self._workspace):
                raise ConnectionError(f"{self._workspace.tracking_uri} does not answer")
            self._send()
        except Exception as error:
            if not self._failing and not isinstance(error, InputError):
                cause = redact(str(error)).partition("\n")[0]
                print(f"{self._name}: MLflow will get the metrics later ({cause}).", file=sys.stderr, flush=True)
            self._failing = True
            return error
        self._failing = False
        return None

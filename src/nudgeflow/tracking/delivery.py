"""Brings records to MLflow in the background, so that no outage holds up the work."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from mlflow.entities import Metric, Param, RunTag

from nudgeflow.system.errors import InputError
from nudgeflow.system.redaction import redact
from nudgeflow.tracking.record import Record
from nudgeflow.tracking.tracker import SQLITE, Tracker, server_is_away
from nudgeflow.workspace.repository import Workspace

ROUND_SECONDS = 10
PATIENCE_SECONDS = 15  # with a server that stops answering in the middle of a round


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

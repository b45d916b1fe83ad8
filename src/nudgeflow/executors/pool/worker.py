"""A worker's side of the pool executor: runs one stored job in a scratch workspace, and stores the output."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from pathlib import Path

from prefect import get_run_logger
from prefect.concurrency.sync import concurrency

from nudgeflow.errors import InputError
from nudgeflow.executors.base import Attempt, require_servers, supervise
from nudgeflow.executors.pool.job import HEARTBEAT, JOB, STOP, JobSpec, Result, unpack
from nudgeflow.executors.pool.pools import REGISTRY_LIMIT
from nudgeflow.executors.pool.storage import WORK_INDEX, DamagedFileError, Storage, files_in, stored_output, stored_work
from nudgeflow.executors.process import ProcessExecutor, RunningProcess
from nudgeflow.pipeline.request import Reply, reply_path
from nudgeflow.pipeline.store import MANIFEST, CacheEntry
from nudgeflow.redaction import redact
from nudgeflow.system.files import digest_file
from nudgeflow.workspace.repository import Workspace

NOT_MIRRORED = ("output", "scratch", "checkpoints")  # finished checkpoints are copied separately

HEARTBEAT_SECONDS = MIRROR_SECONDS = 3.0
MISSED_HEARTBEATS = 5  # a store that is starting up may list nothing
LOG_SECONDS = 1.0
LAST_LINES = 30
REGISTRY_WAIT_SECONDS = 3600


class WorkMirror:
    """Copies a running stage's checkpoints and records to the object store, so that another worker can resume."""

    def __init__(self, entry: CacheEntry, storage: Storage, is_ours: Callable[[], bool]) -> None:
        """`is_ours` turns false when a later attempt has taken the stage over."""
        self._entry, self._storage, self._is_ours = entry, storage, is_ours
        self._state = entry.workspace.state()
        self._folder = stored_work(entry.stage, entry.key)
        self._stored: dict[str, str] = {}
        self._digests: dict[tuple[str, int], str] = {}

    def restore(self) -> None:
        self._stored = self._storage.read(f"{self._folder}/{WORK_INDEX}") or {}
        try:
            self._storage.download(self._folder, self._stored, self._state)
        except DamagedFileError as error:  # training then goes back to the checkpoint before
            print(error, file=sys.stderr)

    def save(self) -> None:
        with tempfile.TemporaryDirectory(dir=self._entry.workspace.state("tmp")) as scratch:
            try:
                files = dict(self._snapshot(Path(scratch)))
            except FileNotFoundError:  # an old checkpoint was being removed
                return
            # Once the stage has finished, its work is being removed. The copy must last until the flow has the output.
            if files == self._stored or self._entry.folder.exists() or not self._is_ours():
                return
            self._storage.upload(Path(scratch), files, self._folder)
        if self._is_ours():
            self._storage.write(f"{self._folder}/{WORK_INDEX}", files)
            self._stored = files
            self._storage.remove(self._folder, self._storage.names(self._folder) - {WORK_INDEX, *files.values()})

    def _snapshot(self, destination: Path) -> Iterator[tuple[str, str]]:
        """A copy that training does not change. The journal is copied last, so it covers the checkpoints."""
        work = self._entry.work
        checkpoints = [self._copy(path, destination, link=True) for path in files_in(work.glob("checkpoints/step-*"))]
        records = [path for path in work.glob("[!.]*") if path.name not in NOT_MIRRORED]
        # What `evaluate` and `distil` resume from.
        answers = [*self._state.glob("answers/*.jsonl"), *self._state.glob(f"teacher/{self._entry.key}.jsonl")]
        for name in [self._copy(path, destination) for path in files_in([*records, *answers])]:
            yield name, digest_file(destination / name)
        for name in checkpoints:
            version = (name, (destination / name).stat().st_mtime_ns)
            if version not in self._digests:
                self._digests[version] = digest_file(destination / name)
            yield name, self._digests[version]

    def _copy(self, path: Path, destination: Path, link: bool = False) -> str:
        name = path.relative_to(self._state).as_posix()
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        if link:
            (destination / name).hardlink_to(path)
        else:
            shutil.copyfile(path, destination / name)
        return name


def do_job(storage: Storage, folder: str) -> Result:
    """The scratch workspace is made in the current folder, which a worker provides for each run and then removes."""
    job = JobSpec.model_validate(storage.read(f"{folder}/{JOB}"))
    heartbeat = Heartbeat(storage, folder)
    with (
        _every(HEARTBEAT_SECONDS, heartbeat.beat),
        tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch,
        chdir(scratch),
    ):
        try:
            require_servers()
            return _run(job, storage, Workspace(Path(scratch)), heartbeat)
        except Exception as error:
            get_run_logger().error(redact(traceback.format_exc()))
            return Result(status=2 if isinstance(error, InputError) else 1, reply=Reply.failure(error))


def _run(job: JobSpec, storage: Storage, workspace: Workspace, heartbeat: "Heartbeat") -> Result:
    pipeline = unpack(job, storage, workspace)
    stage = pipeline.stage(job.stage)
    entry = pipeline.entry(stage, job.key_inputs)
    attempt = Attempt(pipeline, stage, workspace.state("tmp") / "request.json")
    attempt.request.write_text(job.request.model_dump_json())
    executor = LoggingExecutor(workspace.state() / "stage.log")
    mirror = WorkMirror(entry, storage, heartbeat.is_ours)
    mirror.restore()
    with _registry_lock(job), _every(LOG_SECONDS, executor.relay), _every(MIRROR_SECONDS, mirror.save):
        status = supervise(executor, attempt)
    if manifest := entry.manifest():
        storage.upload(entry.folder, manifest.files, stored_output(stage.name, entry.key))
        storage.write(f"{stored_output(stage.name, entry.key)}/{MANIFEST}", manifest.model_dump())
    path = reply_path(attempt.request)
    reply = Reply.model_validate_json(path.read_bytes()) if path.exists() else None
    return Result(status=status, reply=reply, last_lines=list(executor.last_lines))


def _registry_lock(job: JobSpec) -> AbstractContextManager[None]:
    """A file lock reaches neither another workspace, nor the worker of a flow that was killed."""
    if job.stage != "register":
        return nullcontext()
    return concurrency(
        REGISTRY_LIMIT, timeout_seconds=REGISTRY_WAIT_SECONDS, strict=True, raise_on_lease_renewal_failure=False
    )


class Heartbeat:
    """Shows the flow that this worker is alive, and stops the worker when the flow asks or has moved on."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder
        self._stopping, self._missed = False, 0

    def is_ours(self) -> bool:
        return JOB in self._storage.names(self._folder)

    def beat(self) -> None:
        names = self._storage.names(self._folder)
        self._missed = 0 if JOB in names else self._missed + 1
        if (STOP in names or self._missed >= MISSED_HEARTBEATS) and not self._stopping:
            self._stopping = True
            os.kill(os.getpid(), signal.SIGTERM)  # the same way out as on pre-emption: checkpoint, upload, exit
        if JOB in names:
            self._storage.write(f"{self._folder}/{HEARTBEAT}", time.time())


class StageOnWorker(RunningProcess):
    def terminate(self) -> None:
        """An eviction and the flow may both ask the worker to stop. The second must not cut the checkpoint short."""
        signal.signal(signal.SIGTERM, lambda *_: None)
        super().terminate()


class LoggingExecutor(ProcessExecutor):
    """Passes what the stage prints on to the log of the Prefect run."""

    def __init__(self, log: Path) -> None:
        super().__init__(preload=False)
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._log, self._offset, self._logger = log, 0, get_run_logger()
        log.touch()

    def start(self, attempt: Attempt) -> RunningProcess:
        stderr = os.dup(2)
        try:
            with self._log.open("ab") as log:
                os.dup2(log.fileno(), 2)
            return StageOnWorker(self._launch(attempt))
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)

    def relay(self) -> None:
        with self._log.open("rb") as log:
            log.seek(self._offset)
            whole_lines = b"".join(log.read().rpartition(b"\n")[:2])
        self._offset += len(whole_lines)
        for line in filter(str.strip, redact(whole_lines.decode(errors="replace")).splitlines()):
            self.last_lines.append(line)
            self._logger.info("%s", line)
            print(line, flush=True)


@contextmanager
def _every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Do something in the background: at once, at intervals, and a last time when the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while True:
            last = ended.is_set()
            try:
                action()
            except Exception as error:  # a store that is briefly away must not stop training
                print(f"{action.__qualname__} failed: {redact(str(error))}", file=sys.stderr, flush=True)
            if last:
                return
            ended.wait(seconds)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()

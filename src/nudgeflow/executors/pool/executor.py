"""Runs each stage as a flow run on a Prefect work pool, and downloads its output.

The workspace's cache stays the source of truth. The object store only carries files, and is refilled from the cache.
"""

import sys
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from prefect import get_client
from prefect.runtime import flow_run
from prefect.states import Cancelled

from nudgeflow.executors.base import Attempt
from nudgeflow.executors.pool.job import HEARTBEAT, RESULT, STOP, Result, pack
from nudgeflow.executors.pool.job_templates import job_variables
from nudgeflow.executors.pool.kubernetes import JobWatch
from nudgeflow.executors.pool.pools import has_workers, job_namespace, pool_of, stage_deployment, worker_command
from nudgeflow.executors.pool.storage import WORK_INDEX, Storage, stored_attempts, stored_output, stored_work
from nudgeflow.pipeline.leases import is_locked
from nudgeflow.pipeline.request import Reply, heartbeat_path, reply_path
from nudgeflow.pipeline.store import MANIFEST, Manifest
from nudgeflow.system.files import write_json

POLL_SECONDS = 1.0
CRASH_SILENCE_SECONDS = 15.0  # several heartbeats


class PoolExecutor:
    def warm_up(self) -> None:
        """The workers are running already."""

    def start(self, attempt: Attempt) -> "RemoteRun":
        running = RemoteRun(attempt)
        try:
            running.begin()
        except BaseException:
            running.close()
            raise
        return running


class RemoteRun:
    def __init__(self, attempt: Attempt) -> None:
        pipeline, stage = attempt.pipeline, attempt.stage
        pipeline.pin_state(stage)
        self._attempt = attempt
        self._key_inputs = pipeline.key_inputs(stage)
        self._entry = pipeline.entry(stage, self._key_inputs)
        self._storage = Storage(pipeline.settings.executor.pool.storage)
        self._client = get_client(sync_client=True)
        self._folder = f"{stored_attempts(stage.name, self._entry.key)}/{uuid.uuid4().hex}"
        self._cleanup = ExitStack()
        self._run_id: uuid.UUID | None = None  # None while no worker has anything to do
        self._status: int | None = None
        self._last_beat: Any = None
        self._last_heard = time.monotonic()
        self._watch: JobWatch | None = None

    def begin(self) -> None:
        # The locks that the stage would hold if it ran here.
        for name in [self._entry.key, *(["registry"] if self._entry.stage == "register" else [])]:
            if is_locked(self._entry.workspace, name):
                self._say("waiting for another run")
            self._cleanup.enter_context(self._entry.workspace.lock(name))
        if self._entry.manifest() or self._collect_output():
            self._finish(Result(status=0, reply=Reply(key=self._entry.key)))
        else:
            self._submit()

    def wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while self._status is None:
            if result := self._poll():
                self._finish(result)
            elif time.monotonic() >= deadline:
                break
            else:
                time.sleep(POLL_SECONDS)
        return self._status

    def terminate(self) -> None:
        with suppress(Exception):  # a server that is away must not hide why we are stopping
            self._storage.write(f"{self._folder}/{STOP}", True)
            if self._last_beat is None:
                self._cancel()

    def close(self) -> None:
        with self._cleanup:
            with suppress(Exception):
                self._storage.remove(self._folder)  # a worker that still has the job stops when it sees this
            with suppress(Exception):
                self._cancel()
            # Kubernetes removes a finished Job, whose pod may still be reporting to Prefect.
            if self._watch and (self._run_id or self._status != 0):
                self._watch.delete_jobs()

    def _submit(self) -> None:
        settings, stage = self._attempt.pipeline.settings, self._entry.stage
        pool, variables = pool_of(settings, stage), job_variables(settings, stage)
        deployment = stage_deployment(self._client, settings, pool)
        self._entry.work.mkdir(parents=True, exist_ok=True)  # gc learns of the stored checkpoints from it
        self._storage.remove(stored_attempts(stage, self._entry.key))  # stops the worker of a flow that was killed
        pack(self._attempt, self._key_inputs, self._storage, self._folder)
        if settings.executor.pool.type == "kubernetes":
            namespace = job_namespace(self._client, pool, variables)
            self._watch = JobWatch(namespace, self._entry.key, settings.executor.pool.placement_seconds, self._say)
            self._watch.delete_jobs()
            variables["key"] = self._watch.key
        run = self._client.create_flow_run_from_deployment(
            deployment,
            name=f"{self._attempt.stage.slug}-{flow_run.name}",
            parameters={"storage": self._storage.url, "folder": self._folder},
            job_variables=variables,
        )
        self._run_id = run.id
        if not has_workers(self._client, pool):
            self._say(f"waiting for a worker. Start one with `{worker_command(settings, pool)}`.")

    def _poll(self) -> Result | None:
        """A server that is briefly away costs nothing. One that stays away stops the heartbeat."""
        state = None
        with suppress(Exception):
            assert self._run_id
            state = self._client.read_flow_run(self._run_id).state
        try:
            # After the state, because a worker writes its result before its run ends.
            result, beat = (self._storage.read(f"{self._folder}/{name}") for name in (RESULT, HEARTBEAT))
        except Exception:  # each file system raises its own errors
            self._last_heard = time.monotonic()  # the store is down, so the silence is not the worker's
            return None
        if result:
            ended = Result.model_validate(result)
            return self._with_cause(ended, bool(ended.status and not ended.reply))
        if state and state.is_final():
            how = f"its run on the pool ended as {state.name}. {state.message or ''}".strip()
            failed = self._with_cause(_failure(how))
            if beat and state.is_crashed():
                self._let_worker_save()
            return failed
        if self._watch and self._run_id and (failure := self._watch.failure(self._run_id)):
            return Result(status=1, reply=failure)
        if state and state.is_cancelling():  # someone pressed Cancel, which a job's container cannot notice itself
            self.terminate()
        if beat != self._last_beat or (state and state.is_scheduled()) or (self._watch and self._watch.is_waiting):
            self._last_beat, self._last_heard = beat, time.monotonic()
            heartbeat_path(self._attempt.request).touch()
        limit = self._attempt.pipeline.settings.executor.pool.lost_worker_seconds
        if beat and time.monotonic() - self._last_heard > limit:
            return _failure(f"its worker is lost: it was silent for {limit:g} s (executor.pool.lost_worker_seconds).")
        return None

    def _let_worker_save(self) -> None:
        """Prefect calls a run crashed once its pod is told to stop. Giving the job up now would lose its checkpoint."""
        deadline = time.monotonic() + self._attempt.pipeline.settings.executor.grace_seconds
        while time.monotonic() < min(deadline, self._last_heard + CRASH_SILENCE_SECONDS):
            time.sleep(POLL_SECONDS)
            with suppress(Exception):
                if (beat := self._storage.read(f"{self._folder}/{HEARTBEAT}")) != self._last_beat:
                    self._last_beat, self._last_heard = beat, time.monotonic()

    def _with_cause(self, result: Result, is_unclear: bool = True) -> Result:
        """Mark the run as over. If its result does not say why it failed, ask Kubernetes."""
        run, self._run_id = self._run_id, None
        cause = self._watch.cause_of_death(run) if self._watch and run and is_unclear else None
        return result.model_copy(update={"reply": cause}) if cause else result

    def _finish(self, result: Result) -> None:
        if self._entry.stage == "distil":
            self._collect_paid_answers()
        if result.reply and result.reply.key:
            if result.reply.key != self._entry.key:  # the worker has other libraries than we expected
                with suppress(OSError):
                    self._entry.work.rmdir()
                self._entry = replace(self._entry, key=result.reply.key)
            try:
                if not (self._entry.manifest() or self._collect_output()):
                    result = _failure(f"its output has gone from {self._storage.url}.")
            except Exception as error:  # if raised, `supervise` would take it for a request to stop
                result = Result(status=1, reply=Reply.failure(error))
        elif result.last_lines and not (result.reply and result.reply.error):
            self._say("\n  ".join(["the last lines from its worker:", *result.last_lines]))
        if result.reply:
            write_json(reply_path(self._attempt.request), result.reply.model_dump())
        self._status = result.status

    def _collect_output(self) -> bool:
        """Move the stored output into the cache, if a worker has finished it."""
        folder = stored_output(self._entry.stage, self._entry.key)
        if (fields := self._storage.read(f"{folder}/{MANIFEST}")) is None:
            return False
        manifest = Manifest.model_validate(fields)
        if not self._storage.names(folder).issuperset(manifest.files.values()):
            return False
        output = self._entry.begin()
        self._storage.download(folder, manifest.files, output)
        self._entry.commit(output, manifest)
        self._storage.remove(stored_work(self._entry.stage, self._entry.key))
        return True

    def _collect_paid_answers(self) -> None:
        """Those of an attempt that failed, since the remedy may give the stage another key."""
        folder = stored_work(self._entry.stage, self._entry.key)
        with suppress(Exception):  # they stay in the store for a retry
            mirrored = self._storage.read(f"{folder}/{WORK_INDEX}") or {}
            journals = {name: sha for name, sha in mirrored.items() if name.startswith("teacher/")}
            self._storage.download(folder, journals, self._entry.workspace.state())

    def _cancel(self) -> None:
        """The run of a lost worker would otherwise stay Running, and hold a place in its pool."""
        if self._run_id:
            self._client.set_flow_run_state(self._run_id, Cancelled(message="The flow gave it up."), force=True)

    def _say(self, message: str) -> None:
        print(f"{self._entry.stage}: {message}", file=sys.stderr, flush=True)


def _failure(message: str) -> Result:
    return Result(status=1, reply=Reply(message=message))

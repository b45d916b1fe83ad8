"""Watches one attempt until it ends, hangs or runs out of time, and leaves nothing of it running."""

import sys
import time
from contextlib import closing
from pathlib import Path

from nudgeflow.executors.base import Attempt, Executor, Running
from nudgeflow.pipeline.request import heartbeat_path

POLL_SECONDS = 1.0


class AttemptError(Exception):
    """The attempt failed or was stopped, for a reason that may pass."""


def supervise(executor: Executor, attempt: Attempt) -> int:
    """Returns the attempt's exit status. Both of its clocks start when the executor has started it."""
    name, timeout = attempt.stage.name, attempt.resources.timeout_seconds
    grace = attempt.pipeline.settings.executor.grace_seconds
    with closing(executor.start(attempt)) as running:
        try:
            status = _watch(running, attempt)
        except AttemptError:
            raise  # what has hung cannot save anything
        except BaseException:
            running.terminate()
            print(f"{name}: stopping. Training saves a checkpoint first; Ctrl-C skips that.", file=sys.stderr)
            running.wait(grace)
            raise
        if status is None:
            running.terminate()  # training writes a checkpoint first
            if (status := running.wait(grace)) != 0:
                raise AttemptError(f"{name} was stopped after {timeout:g} s, its timeout_seconds.")
    return status or 0


def _watch(running: Running, attempt: Attempt) -> int | None:
    """The exit status, or None when the time is up."""
    timeout, patience = attempt.resources.timeout_seconds, attempt.pipeline.settings.executor.heartbeat_seconds
    started = heard = time.monotonic()
    last_beat = None
    while (status := running.wait(POLL_SECONDS)) is None:
        # Only a change counts, since another machine's clock may have set the time.
        if (beat := _modified(heartbeat_path(attempt.request))) != last_beat:
            last_beat, heard = beat, time.monotonic()
        if time.monotonic() - heard > patience:
            raise AttemptError(
                f"{attempt.stage.name} has hung: it showed no sign of work for {patience:g} s "
                "(executor.heartbeat_seconds)."
            )
        if timeout and time.monotonic() - started > timeout:
            return None
    return status


def _modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None

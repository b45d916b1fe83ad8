"""Watches one attempt until it ends, and leaves nothing of it running."""

from contextlib import closing

from nudgeflow.tasks.executors import Attempt, Executor
from nudgeflow.tasks.lifeline import GRACE_SECONDS

POLL_SECONDS = 1.0


def supervise(executor: Executor, attempt: Attempt) -> int:
    """Returns the attempt's exit status."""
    with closing(executor.start(attempt)) as running:
        try:
            while (status := running.wait(POLL_SECONDS)) is None:
                pass
        except BaseException:
            running.terminate()  # training writes a checkpoint first
            running.wait(GRACE_SECONDS)
            raise
    return status

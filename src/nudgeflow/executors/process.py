"""Runs each stage in a child process on this machine."""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from nudgeflow.executors.base import Attempt
from nudgeflow.executors.entry import run_as_child, run_attempt
from nudgeflow.pipeline.request import secret_environment

REAP_SECONDS = 10


class ProcessExecutor:
    """Forks each stage from a server that has imported the heavy libraries, which saves seconds a stage."""

    def __init__(self, preload: bool = True) -> None:
        """A process that will run only one stage is quicker without `preload`."""
        self._forks = preload and sys.platform == "linux"  # on macOS, system libraries do not survive a fork
        self._context: Any = multiprocessing.get_context("forkserver" if self._forks else "spawn")

    def warm_up(self) -> None:
        if self._forks:
            self._context.set_forkserver_preload(["nudgeflow.executors.preload"])
            multiprocessing.forkserver.ensure_running()

    def start(self, attempt: Attempt) -> "RunningProcess":
        return RunningProcess(self._launch(attempt))

    def _launch(self, attempt: Attempt) -> Any:
        self.warm_up()
        secrets = secret_environment(attempt.pipeline.params)
        command = partial(run_attempt, attempt.stage.name, attempt.request)
        process = self._context.Process(target=run_as_child, args=(command, attempt.arguments, secrets))
        process.start()
        return process


class RunningProcess:
    def __init__(self, process: Any) -> None:
        self._process = process

    def wait(self, seconds: float) -> int | None:
        self._process.join(seconds)
        return self._process.exitcode

    def terminate(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # it may be too young to have a group
        self._process.join(REAP_SECONDS)  # so that its lock is free for the next attempt

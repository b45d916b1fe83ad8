"""Executors launch `nudgeflow stage`. Retrying is Prefect's job, so each launch is a single attempt."""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from nudgeflow.config.pipeline import ExecutorSettings
from nudgeflow.tasks.lifeline import GRACE_SECONDS, run_as_stage_process


class Executor(Protocol):
    def warm_up(self) -> None:
        """Begin whatever makes the first launch quicker, without waiting for it."""

    def launch(self, arguments: Sequence[str]) -> int:
        """Run `nudgeflow ARGUMENTS` in the workspace and return its exit status. Leave nothing running."""


class ProcessExecutor:
    """Forks each stage from a server that has imported the heavy libraries, which saves seconds a stage."""

    def __init__(self) -> None:
        self._forks = sys.platform == "linux"  # on macOS, system libraries do not survive a fork
        self._context: Any = multiprocessing.get_context("forkserver" if self._forks else "spawn")

    def warm_up(self) -> None:
        if self._forks:
            self._context.set_forkserver_preload(["nudgeflow.tasks.preload"])
            multiprocessing.forkserver.ensure_running()

    def launch(self, arguments: Sequence[str]) -> int:
        self.warm_up()
        process = self._context.Process(target=run_as_stage_process, args=(list(arguments),))
        process.start()
        try:
            process.join()
        except BaseException:
            process.terminate()  # training writes a checkpoint first
            process.join(GRACE_SECONDS)
            raise
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        return int(process.exitcode)


def make_executor(settings: ExecutorSettings) -> Executor:
    return {"process": ProcessExecutor}[settings.kind]()

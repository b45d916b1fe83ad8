"""Runs a grading function in killable processes, under limits on time and memory."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from queue import Empty, SimpleQueue
from typing import Any

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import InputError
from nudgeflow.rewards.base import CLOCK_FACTOR, Grade

START_SECONDS = 300


def worker_count(settings: RewardSettings) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return settings.workers or min(cores, 16)


def clock_seconds(settings: RewardSettings) -> float:
    return settings.wait_seconds or settings.seconds * CLOCK_FACTOR


class Pool:
    """Workers start when first needed. They are plain subprocesses, so any thread or child process may own a pool."""

    def __init__(self, import_path: str, settings: RewardSettings) -> None:
        self._import_path = import_path
        self._settings = settings
        self._threads = ThreadPoolExecutor(worker_count(settings))
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self._started: list[Worker] = []

    def map(self, requests: Sequence[tuple[Any, ...]]) -> list[Grade]:
        """The function's grade for each tuple of arguments, in order."""
        return list(self._threads.map(self._grade, requests))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._started:
            worker.kill()

    def _grade(self, arguments: tuple[Any, ...]) -> Grade:
        try:
            worker = self._idle.get_nowait()
        except Empty:
            worker = Worker()
            self._started.append(worker)
            worker.load(self._import_path, self._settings)
        try:
            # The worker keeps its own time. This deadline is for a function that disarms it.
            grade = worker.ask(arguments, clock_seconds(self._settings) + 5)
        except TimeoutError as error:
            worker.kill()
            return Grade.excuse("timeout", str(error))
        except (EOFError, OSError):
            worker.kill()
            return Grade.excuse("error", f"the worker for {self._import_path} died")
        self._idle.put(worker)
        return grade


class Worker:
    """The pool's handle on one grading process, which runs worker.py."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nudgeflow.rewards.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a grader's prints must not reach a command's JSON output
                env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )

    def load(self, import_path: str, settings: RewardSettings) -> None:
        if fault := self.ask(
            (import_path, settings.seconds, clock_seconds(settings), settings.memory_mb), START_SECONDS
        ):
            raise InputError(fault)

    def ask(self, message: tuple[Any, ...], seconds: float) -> Any:
        self._connection.send(message)
        if not self._connection.poll(seconds):
            raise TimeoutError(f"A grading worker gave no answer in {seconds:g} s.")
        return self._connection.recv()

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

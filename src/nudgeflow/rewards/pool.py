"""Runs a grading function in a pool of killable processes, under limits on time and memory."""

import asyncio
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import InputError
from nudgeflow.rewards.base import CLOCK_FACTOR, Grade, as_grade, is_outage
from nudgeflow.rewards.worker import CallError, Child, ForkServer, ProcessEndedError
from nudgeflow.system.plugins import load_plugin


def worker_count(settings: RewardSettings) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return settings.workers or min(cores, 16)


class Pool:
    """Workers start when first needed."""

    def __init__(self, import_path: str, settings: RewardSettings, calls_services: bool = True) -> None:
        """If the function calls no service, only the response can make it slow, so no timeout is excused."""
        self._import_path, self._calls_services = import_path, calls_services
        self._settings = settings if calls_services else settings.model_copy(update={"wait_seconds": None})
        self._threads = ThreadPoolExecutor(worker_count(settings))
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self._started: list[Worker] = []

    def map(self, requests: Sequence[tuple[Any, ...]]) -> list[Grade]:
        """The function's grade for each tuple of arguments, in order."""
        grades = self._threads.map(self._grade, requests)
        return [each if self._calls_services or each.verdict != "timeout" else Grade.of("timeout") for each in grades]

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
            grade = worker.grade(arguments)
        except TimeoutError as error:
            worker.kill()
            return Grade.excuse("timeout", str(error))
        except OSError:
            worker.kill()
            return Grade.excuse("error", f"the worker for {self._import_path} died")
        self._idle.put(worker)
        return grade


class Worker:
    """Grades one response at a time. Each has its own fork server, so no two share a connection opened on import."""

    def __init__(self) -> None:
        self._server = ForkServer()
        self._child: Child | None = None

    def load(self, import_path: str, settings: RewardSettings) -> None:
        self._import_path, self._memory_mb = import_path, settings.memory_mb
        self._clock_seconds = settings.wait_seconds or settings.seconds * CLOCK_FACTOR
        try:
            self._server.load(partial(TimedFunction, import_path, settings.seconds, self._clock_seconds))
        except CallError as error:
            raise InputError(f"Importing {import_path!r} raised {error}. Correct the module.") from None

    def grade(self, arguments: tuple[Any, ...]) -> Grade:
        """Raises an `OSError` if this worker can grade no more."""
        child = self._child = self._child or self._server.fork(self._memory_mb)
        try:
            # The child keeps its own time. This deadline is for a function that disarms its timers.
            return child.call("grade", *arguments, seconds=self._clock_seconds + 5)
        except CallError as error:
            return Grade.of("error", f"{self._import_path}: {error}")
        except ProcessEndedError as error:
            if error.status is None:
                raise
            child.close()
            self._child = None
            return self._grade_of_exit(error.status)

    def kill(self) -> None:
        self._server.close()

    def _grade_of_exit(self, status: int) -> Grade:
        if status == -signal.SIGPROF:
            return Grade.of("timeout")
        if status == -signal.SIGALRM:  # it was waiting, not computing
            waited = f"{self._import_path} gave no grade in {self._clock_seconds:g} s"
            return Grade.excuse("timeout", f"{waited}; rewards.wait_seconds can allow more")
        return Grade.of("error", f"{self._import_path} ended its process with status {status}")


class TimedFunction:
    """The grading function, as a fork server holds it."""

    def __init__(self, import_path: str, cpu_seconds: float, clock_seconds: float) -> None:
        self._function = load_plugin(import_path)
        if not callable(self._function):
            raise InputError(f"{import_path!r} is no function. Name one of (problem, response).")
        self._timers = {signal.ITIMER_PROF: cpu_seconds, signal.ITIMER_REAL: clock_seconds}
        self._runner = asyncio.Runner()  # one loop for all calls, as an async client belongs to the loop that used it

    def grade(self, *arguments: Any) -> Grade:
        # With no handler their signals kill, even in the middle of a huge multiplication.
        for timer, seconds in self._timers.items():
            signal.setitimer(timer, seconds)
        try:
            result = self._function(*arguments)
            return as_grade(self._runner.run(result) if inspect.iscoroutine(result) else result)
        except Exception as error:
            detail = f"{_place(error, self._function)}: {error!r}"
            return Grade.excuse("error", detail) if is_outage(error) else Grade.of("error", detail)
        finally:
            for timer in self._timers:
                signal.setitimer(timer, 0)


def _place(error: Exception, function: Callable[..., Any]) -> str:
    """The grader's module, and the last line of its file that the error passed through."""
    file = getattr(sys.modules.get(function.__module__), "__file__", None)
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}, `{own[-1].line}`" if own else function.__module__

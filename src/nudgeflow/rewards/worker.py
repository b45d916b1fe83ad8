"""A pool worker: loads one grading function, then answers requests in a child that a limit may kill."""

import asyncio
import inspect
import math
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Any

from nudgeflow.errors import InputError
from nudgeflow.rewards.base import CLOCK_FACTOR, ROUNDING, Grade, is_outage
from nudgeflow.system.plugins import load_plugin


def main(connection: Connection) -> None:
    # A shutdown sends this to every process, and training needs true grades for the step that it then saves.
    signal.signal(signal.SIGTERM, lambda *_: None)
    import_path, seconds, wait_seconds, memory_mb = connection.recv()
    try:
        function = load_plugin(import_path)
    except InputError as error:
        connection.send(str(error))
        return
    except Exception as error:
        connection.send(f"Importing {import_path!r} raised {error!r}. Correct the module.")
        return
    connection.send(None if callable(function) else f"{import_path!r} is no function. Name one of (problem, response).")
    # Forking makes a fresh start after a kill cheap: the imports are not paid again.
    while (child := os.fork()) != 0:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if -status == signal.SIGPROF:
            grade = Grade.of("timeout")
        elif -status == signal.SIGALRM:  # it was waiting, not computing
            waited = f"{import_path} gave no grade in {wait_seconds:g} s; rewards.wait_seconds can allow more"
            grade = Grade.excuse("timeout", waited)
        else:
            grade = Grade.of("error", f"{import_path} ended its process with status {status}")
        try:
            connection.send(grade)
        except OSError:  # the pool is gone
            return
    resource.setrlimit(resource.RLIMIT_DATA, (memory_mb << 20, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    serve(connection, function, seconds, wait_seconds)


def serve(connection: Connection, function: Callable[..., Any], seconds: float, wait_seconds: float = 0) -> None:
    runner = asyncio.Runner()  # one loop for all calls, as an async client belongs to the loop that first used it
    while True:
        try:
            arguments = connection.recv()
        except (EOFError, OSError):
            return
        # With no handler these signals kill, even in the middle of a huge multiplication.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_REAL, wait_seconds or seconds * CLOCK_FACTOR)
        try:
            result = function(*arguments)
            grade = as_grade(runner.run(result) if inspect.iscoroutine(result) else result)
        except Exception as error:
            grade = (Grade.excuse if is_outage(error) else Grade.of)("error", f"{_place(error, function)}: {error!r}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(grade)


def _place(error: Exception, function: Callable[..., Any]) -> str:
    """The grader's module, and the last line of its file that the error passed through."""
    file = getattr(sys.modules.get(function.__module__), "__file__", None)
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}, `{own[-1].line}`" if own else function.__module__


def as_grade(result: Any) -> Grade:
    if isinstance(result, Mapping) and result:
        parts = {str(name): float(score) for name, score in result.items() if name != "reward"}
        if not all(map(math.isfinite, parts.values())):
            raise ValueError(f"each part must be a finite number, unlike {parts!r}")
        whole = result["reward"] if "reward" in result else fmean(as_grade(each).reward or 0 for each in parts.values())
        return replace(as_grade(whole), parts=parts)
    if result is None:
        return Grade.of("unusable")
    reward = result.reward if isinstance(result, Grade) else result
    if reward is not None and not -ROUNDING <= reward <= 1 + ROUNDING:
        raise ValueError(f"a reward must lie between 0 and 1, not {reward!r}")
    if reward is not None:
        reward = 1.0 if reward >= 1 - ROUNDING else max(0.0, round(float(reward), 12))
    if isinstance(result, Grade):
        return replace(result, reward=reward)
    return Grade("correct" if reward == 1 else "wrong", reward)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))

"""The worker of `deploy --serve`, which lets its runs checkpoint when it is stopped, and ends in a bounded time."""

import asyncio
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import anyio
import psutil
from prefect.workers.process import ProcessWorker

from nudgeflow.executors.pool.entry import DETACH_VARIABLE
from nudgeflow.executors.pool.job_templates import ENTRY

RECORDING_SECONDS = 15  # after a stage's grace period, for the flow to record how it ended
CLOSING_SECONDS = 10  # for Prefect to shut down, which it would try for minutes if its server were away
POLL_SECONDS = 0.2


class ScheduleWorker(ProcessWorker):
    stopping = False
    active = 0  # runs, from their launch until Prefect has been told how they ended

    @classmethod
    def __dispatch_key__(cls) -> str:
        return "nudgeflow-schedule"  # under its type, it would displace Prefect's own class

    async def get_and_submit_flow_runs(self) -> list[Any]:
        return [] if self.stopping else await super().get_and_submit_flow_runs()

    async def run(self, flow_run: Any, configuration: Any, task_status: Any = None) -> Any:
        # The run must get one stop signal, from us. A second, from the terminal, would make it skip its checkpoint.
        configuration.env = configuration.env | {DETACH_VARIABLE: "1"}
        self.active += 1
        try:
            return await super().run(flow_run, configuration, task_status)
        finally:
            self.active -= 1


def work_until_stopped(pool: str, grace_seconds: float) -> None:
    """After SIGINT or SIGTERM its runs have the grace period to stop, or until a second signal."""
    asyncio.run(_work(ScheduleWorker(pool), grace_seconds + RECORDING_SECONDS))


async def _work(worker: ScheduleWorker, stop_seconds: float) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    print("Serving. Ctrl-C stops it.", flush=True)
    scope = anyio.CancelScope()  # Prefect can swallow a single `Task.cancel`, and work on

    async def serve() -> None:
        with scope:
            await worker.start(printer=lambda *_: None)

    working, stop = asyncio.create_task(serve()), asyncio.create_task(signals.get())
    await asyncio.wait([working, stop], return_when=asyncio.FIRST_COMPLETED)
    if stop.done():
        worker.stopping = True
        await _stop_runs(worker, stop_seconds, signals)
        last_resort = threading.Timer(CLOSING_SECONDS, os._exit, [0])  # an embedded server dies with this process
        last_resort.daemon = True
        last_resort.start()
        await _kill_runs(worker)
        scope.cancel()
    await working


async def _stop_runs(worker: ScheduleWorker, seconds: float, signals: asyncio.Queue[int]) -> None:
    deadline, told = time.monotonic() + seconds, set[psutil.Process]()
    while worker.active and signals.empty() and time.monotonic() < deadline:
        for run in set(_runs()) - told:  # one may have been starting
            told.add(run)
            with suppress(psutil.NoSuchProcess):
                run.terminate()
        await asyncio.sleep(POLL_SECONDS)


async def _kill_runs(worker: ScheduleWorker) -> None:
    """Kill the runs with their stages, and wait for the worker to record them as crashed."""
    while worker.active:
        for run in _runs():
            with suppress(psutil.NoSuchProcess):
                for process in [run, *run.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        await asyncio.sleep(POLL_SECONDS)


def _runs() -> list[psutil.Process]:
    runs = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            runs += [child] if child.cmdline()[-len(ENTRY) :] == ENTRY else []
    return runs

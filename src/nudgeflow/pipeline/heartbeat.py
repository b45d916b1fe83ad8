"""Shows the supervisor that a stage is at work, by advancing a file's modification time."""

import faulthandler
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Processes that only poll each other, or redraw a progress bar, stay below these.
CPU_SHARE = 0.02
BYTES_PER_SECOND = 4096
CLOCK_TICKS_SECONDS = 0.03  # CPU time is counted in ticks, so less than this means nothing
LONGEST_INTERVAL = 30.0


@contextmanager
def heartbeat(path: Path, limit_seconds: float) -> Iterator[Callable[[], None]]:
    """Beats while this process or its children compute or write. Gives a function that reports other progress."""
    progressed, ended = threading.Event(), threading.Event()
    _touch(path)
    threading.Thread(target=_watch, args=(path, limit_seconds, progressed, ended), daemon=True).start()
    try:
        yield progressed.set
    finally:
        ended.set()


def _watch(path: Path, limit_seconds: float, progressed: threading.Event, ended: threading.Event) -> None:
    interval = min(limit_seconds / 8, LONGEST_INTERVAL)
    thresholds = max(CPU_SHARE * interval, CLOCK_TICKS_SECONDS), BYTES_PER_SECOND * interval
    before, missed = _usage(), 0
    while not ended.wait(interval):
        now = _usage()
        changes = (abs(new - old) for new, old in zip(now, before, strict=True))  # a child's end lowers the sums
        if progressed.is_set() or any(change > least for change, least in zip(changes, thresholds, strict=True)):
            progressed.clear()
            _touch(path)
            missed = 0
        elif (missed := missed + 1) == int(limit_seconds / interval) - 2:
            print("The stage shows no sign of work. Its threads are here:", file=sys.stderr, flush=True)
            faulthandler.dump_traceback(2)
        before = now


def _usage() -> tuple[float, int]:
    """The CPU seconds that this process and its children have used, bar this thread's, and the bytes they wrote."""
    own, seconds, written = psutil.Process(), 0.0, 0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error, AttributeError):  # macOS counts no bytes
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
            written += process.io_counters().write_chars
    return seconds - time.thread_time(), written


def _touch(path: Path) -> None:
    with suppress(OSError):  # the stage will report a full disk itself
        path.touch()

"""Shows that a stage is at work: to people as a progress bar, and to its supervisor as a heartbeat."""

import faulthandler
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn
from rich.progress import Progress as Bar

PLAIN_LINE_SECONDS = 30
SHOWN = {
    "reward": "reward {:.2f}",
    "loss": "loss {:.3f}",
    "preference_accuracy": "pairs right {:.0%}",
    "validation_score": "validation {:.1%}",
    "validation_loss": "validation loss {:.3f}",
    "tokens_per_second": "{:,.0f} tokens/s",
}

# Processes that only poll each other, or redraw a progress bar, stay below these.
CPU_SHARE = 0.02
BYTES_PER_SECOND = 4096
CLOCK_TICKS_SECONDS = 0.03  # CPU time is counted in ticks, so less than this means nothing
LONGEST_INTERVAL = 30.0


class Progress:
    def __init__(self, stage: str, beat: Callable[[], None] = lambda: None) -> None:
        self._stage, self._beat = stage, beat
        self._bar: tuple[Bar, TaskID] | None = None
        self._printed = time.monotonic()
        self._latest: dict[str, float] = {}
        self._first: tuple[str, int, float] | None = None  # a resumed stage does not begin at step 0

    def update(self, step: int, total: int, metrics: Mapping[str, float], part: str = "") -> None:
        self._beat()
        title = f"{self._stage} {part}".strip()
        # A step may lack a figure, as between validations. An RL loss says nothing of progress.
        self._latest |= {name: metrics[name] for name in SHOWN if name in metrics}
        names = [name for name in SHOWN if name in self._latest and not (name == "loss" and "reward" in self._latest)]
        shown = [SHOWN[name].format(self._latest[name]) for name in names]
        detail = "  ".join([f"{step}/{total}", *shown, *self._time_left(part, step, total)])
        if sys.stderr.isatty():
            bar, task = self._bar = self._bar or _start_bar()
            bar.update(task, completed=step, total=total, description=title, detail=detail)
        elif time.monotonic() - self._printed >= PLAIN_LINE_SECONDS:
            print(f"{title}: {detail}", file=sys.stderr, flush=True)
            self._printed = time.monotonic()

    def close(self) -> None:
        if self._bar:
            self._bar[0].stop()

    def _time_left(self, part: str, step: int, total: int) -> list[str]:
        if self._first is None or self._first[0] != part:
            self._first = (part, step, time.monotonic())
        _, first_step, started = self._first
        if step <= first_step:
            return []
        seconds = (time.monotonic() - started) / (step - first_step) * (total - step)
        return [f"{timedelta(seconds=round(seconds))} left"]


def _start_bar() -> tuple[Bar, TaskID]:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[detail]}"))
    bar = Bar(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2)
    bar.start()
    return bar, bar.add_task("", detail="")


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

"""A progress bar on a terminal, and an occasional plain line anywhere else."""

import sys
import time
from collections.abc import Callable, Mapping
from datetime import timedelta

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

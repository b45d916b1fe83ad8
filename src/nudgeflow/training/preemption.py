"""Saves the work done so far when SIGTERM comes, without waiting for the step under way.

Until a step's first update, the tensors are those that it began with. So a second thread can save them, with a copy of
the other state, while the step goes on sampling. A step that has begun to update is finished first.
"""

import json
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nudgeflow.models.world import World
from nudgeflow.training.checkpoints import Checkpoints

POLL_SECONDS = 0.2
STOPPED = 128 + signal.SIGTERM


class Preemption:
    """Enter it on the main thread of every rank, once the checkpoint of `step` is restored."""

    def __init__(self, checkpoints: Checkpoints, world: World, step: int) -> None:
        self._checkpoints, self._world, self._saved_step = checkpoints, world, step
        self._savers = world.for_another_thread()
        self._notice = checkpoints.folder / "stop"  # the signal may reach only one of the hosts
        self._changed = threading.Condition()
        self._step, self._updating = step - 1, True  # as if the step before were ending
        self._contents: tuple[dict[str, Tensor], str] = {}, ""
        self._stop_at: int | None = None  # the step that all ranks agreed to save
        self._asked = self._saved = False
        self._failure: Exception | None = None
        self._left = threading.Event()
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> "Preemption":
        if self._world.is_main:
            self._notice.unlink(missing_ok=True)
        self._world.barrier()
        before = signal.signal(signal.SIGTERM, self._on_signal)
        hook = register_optimizer_step_pre_hook(lambda *_: self.before_change())
        self._undo = [lambda: signal.signal(signal.SIGTERM, before), hook.remove]
        threading.Thread(target=self._watch, name="preemption", daemon=True).start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None and any(self._world.gather(self._asked)):
                self._asked = True
                self.before_change()
        finally:
            self._left.set()
            for undo in self._undo:
                undo()

    def between_steps(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        """What is to be saved if the next step is abandoned."""
        contents = tensors, json.dumps(state)
        with self._changed:
            self._step, self._updating, self._contents = step, False, contents
            self._changed.notify_all()

    def before_change(self) -> None:
        """Lets the tensors change, unless they are to be saved as they are. Then it does not return."""
        with self._changed:
            while not self._updating and self._asked and self._stop_at in (None, self._step):
                if self._saved:
                    raise self._failure or SystemExit(STOPPED)
                self._changed.wait(POLL_SECONDS)
            self._updating = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._asked = True
        if self._saved and not self._left.is_set():
            self._left.set()
            raise self._failure or SystemExit(STOPPED)

    def _watch(self) -> None:
        while not (self._asked or self._notice.exists()):
            if self._left.wait(POLL_SECONDS):
                return
        try:
            self._save()
        except Exception as error:
            self._failure = error
        with self._changed:
            self._saved = True
            if not self._left.is_set():  # the main thread may be in a long wait
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _save(self) -> None:
        if self._world.size > 1:
            self._notice.parent.mkdir(parents=True, exist_ok=True)
            self._notice.touch()
        with self._changed:
            self._asked = True
            self._stop_at = max(self._savers.gather(self._step + self._updating))
            self._changed.notify_all()
            while self._step != self._stop_at:
                if self._left.is_set():  # the step failed
                    return
                self._changed.wait(POLL_SECONDS)
        if self._step > self._saved_step:
            self._checkpoints.save(self._step, self._contents[0], json.loads(self._contents[1]))

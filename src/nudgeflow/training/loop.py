"""The one loop: step, report, checkpoint. SFT, DPO, every RL phase and the reward model run on it."""

import json
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, Protocol

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nudgeflow.models.world import World
from nudgeflow.training.checkpoints import Checkpoints
from nudgeflow.training.job import MODEL_FOLDER, Job, Metrics
from nudgeflow.training.policy import Policy
from nudgeflow.training.validation import Validation

POLL_SECONDS = 0.2
STOPPED = 128 + signal.SIGTERM

# Metrics that are also summed over the run.
COUNTS = (
    "tokens",
    "rollouts",
    "ungraded_rollouts",
    "overlong_rows",
    "updates",
    "reviews",
    "interventions",
    "corrected_tokens",
    "cut_tokens",
    "unparsable_verdicts",
    "replays",
    "env_steps",
)


class Trainer(Protocol):
    def step(self, step: int) -> Metrics: ...

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves and fills."""
        ...

    def state(self) -> dict[str, dict[str, Any]]:
        """The live dictionaries that a checkpoint saves and fills."""
        ...


class PolicyTrainer(Trainer, Protocol):
    policy: Policy


def run_loop(
    job: Job, trainer: PolicyTrainer, steps: int, identity: str, validator: Validation | None = None
) -> dict[str, Any]:
    """Take the steps, write the model, and return the counts."""
    totals = take_steps(job, trainer, trainer.policy.world, steps, identity, validator)
    validation = {"validation": validator.conclude()} if validator else {}
    trainer.policy.save(job.output / MODEL_FOLDER)
    return {**totals, **validation}


def take_steps(
    job: Job, trainer: Trainer, world: World, steps: int, identity: str, validator: Validation | None = None
) -> Counter[str]:
    """Train for all the steps, from the last checkpoint if there is one. Returns the totals of `COUNTS`."""
    checkpoints = Checkpoints(job.checkpoints, identity, world) if job.checkpoints else None
    totals: Counter[str] = Counter()

    def tensors() -> dict[str, Tensor]:
        return trainer.tensors() | (validator.tensors() if validator else {})

    def report(step: int, metrics: Metrics) -> None:
        if world.is_main:
            job.report(step, steps, metrics)

    def state() -> dict[str, dict[str, Any]]:
        return trainer.state() | (validator.state() if validator else {}) | {"totals": totals}

    if checkpoints and (saved := checkpoints.restore(tensors())):
        for name, live in state().items():
            live.clear()
            live.update(saved.get(name, {}))  # an older release saved less
    elif validator:
        report(0, validator.validate(0))
    last_saved = time.monotonic()
    with ExitStack() as stack:
        preemption = None
        if checkpoints:
            stack.callback(checkpoints.wait)
            if threading.current_thread() is threading.main_thread():
                preemption = stack.enter_context(Preemption(checkpoints, world, totals["steps"]))
                preemption.between_steps(totals["steps"], tensors(), state())
        for step in range(totals["steps"], steps):
            if validator and validator.has_stalled:
                break
            metrics = _timed_step(trainer, step)
            if preemption:
                preemption.before_change()  # if the step had no update
            totals.update({name: int(metrics[name]) for name in COUNTS if name in metrics}, steps=1)
            report(step + 1, metrics | (validator.observe(step + 1, metrics) if validator else {}))
            due = any(world.gather(time.monotonic() - last_saved >= job.compute.checkpoint_seconds))
            if checkpoints and due:
                checkpoints.save_in_background(step + 1, tensors(), state())
                last_saved = time.monotonic()
            elif checkpoints:
                checkpoints.raise_failure()
            if preemption:
                preemption.between_steps(step + 1, tensors(), state())
    return totals


def _timed_step(trainer: Trainer, step: int) -> Metrics:
    started, cpu_started = time.monotonic(), time.process_time()
    metrics = trainer.step(step)
    seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
    return metrics | {"seconds": seconds, "cpu_seconds": cpu_seconds, "tokens_per_second": metrics["tokens"] / seconds}


class Preemption:
    """Saves a checkpoint on SIGTERM. Enter it on each rank's main thread, after any checkpoint has been restored.

    Until a step's first update, the tensors are those that it began with. So a second thread can save them, with a
    copy of the other state, while the step goes on sampling. A step that has begun to update is finished first.
    """

    def __init__(self, checkpoints: Checkpoints, world: World, step: int) -> None:
        self._checkpoints, self._world, self._saved_step = checkpoints, world, step
        self._saving_world = world.for_another_thread()
        self._notice = checkpoints.folder / "stop"  # the signal may reach only one of the hosts
        self._changed = threading.Condition()
        self._step, self._updating = step - 1, True  # as if the step before were ending
        self._contents: tuple[dict[str, Tensor], str] = {}, ""
        self._stop_at: int | None = None  # the step that all ranks agreed to save
        self._stop_requested = self._saved = False
        self._failure: Exception | None = None
        self._exited = threading.Event()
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
            if kind is None and any(self._world.gather(self._stop_requested)):
                self._stop_requested = True
                self.before_change()
        finally:
            self._exited.set()
            for undo in self._undo:
                undo()

    def between_steps(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Records what to save if the next step is abandoned."""
        contents = tensors, json.dumps(state)
        with self._changed:
            self._step, self._updating, self._contents = step, False, contents
            self._changed.notify_all()

    def before_change(self) -> None:
        """Call it before the tensors change. If they are being saved as they are, it waits for that, and exits."""
        with self._changed:
            while not self._updating and self._stop_requested and self._stop_at in (None, self._step):
                if self._saved:
                    raise self._failure or SystemExit(STOPPED)
                self._changed.wait(POLL_SECONDS)
            self._updating = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._stop_requested = True
        if self._saved and not self._exited.is_set():
            self._exited.set()
            raise self._failure or SystemExit(STOPPED)

    def _watch(self) -> None:
        while not (self._stop_requested or self._notice.exists()):
            if self._exited.wait(POLL_SECONDS):
                return
        try:
            self._save()
        except Exception as error:
            self._failure = error
        with self._changed:
            self._saved = True
            if not self._exited.is_set():  # the main thread may be in a long wait
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _save(self) -> None:
        if self._world.size > 1:
            self._notice.parent.mkdir(parents=True, exist_ok=True)
            self._notice.touch()
        with self._changed:
            self._stop_requested = True
            self._stop_at = max(self._saving_world.gather(self._step + self._updating))
            self._changed.notify_all()
            while self._step != self._stop_at:
                if self._exited.is_set():  # the step failed
                    return
                self._changed.wait(POLL_SECONDS)
        if self._step > self._saved_step:
            self._checkpoints.save(self._step, self._contents[0], json.loads(self._contents[1]))

"""The one loop: step, report, checkpoint. SFT, every RL phase and the reward model run on it."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from torch import Tensor

from nudgeflow.models.world import World
from nudgeflow.training.checkpoints import Checkpoints
from nudgeflow.training.job import MODEL_FOLDER, Job, Metrics
from nudgeflow.training.policy import Policy
from nudgeflow.training.preemption import Preemption
from nudgeflow.training.validation import Validation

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
    """Train for all the steps, from the last checkpoint if there is one."""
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
    with ExitStack() as leaving:
        preemption = None
        if checkpoints:
            leaving.callback(checkpoints.wait)
            if threading.current_thread() is threading.main_thread():
                preemption = leaving.enter_context(Preemption(checkpoints, world, totals["steps"]))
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


@contextmanager
def noting_sigterm(enabled: bool = True) -> Iterator[threading.Event]:
    """Turns SIGTERM into an event, so that the caller chooses when to stop."""
    terminated = threading.Event()
    if not enabled or threading.current_thread() is not threading.main_thread():
        yield terminated
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, previous)

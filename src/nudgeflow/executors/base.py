"""What all executors share: starting an attempt with its variables and GPUs, and watching it. Prefect retries it."""

import os
import re
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nudgeflow.config.executor import Resources, runs_model
from nudgeflow.config.parts import LlmJudgeSettings
from nudgeflow.config.settings import Settings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import heartbeat_path
from nudgeflow.pipeline.stage import Stage
from nudgeflow.system.commands import NO_TELEMETRY, QUIET_LOGS

POLL_SECONDS = 1.0

FORWARDED = re.compile(r"(MLFLOW|AWS|HF)_\w+|VLLM_API_KEY|OMP_NUM_THREADS|(?i:(https?|all|no)_proxy)")

GPUS_VARIABLE = "NUDGEFLOW_GPUS"  # how many the container or worker was meant to have


@dataclass(frozen=True)
class Attempt:
    pipeline: Pipeline
    stage: Stage
    request: Path  # inside the workspace. The reply and the heartbeat appear beside it

    @property
    def arguments(self) -> list[str]:
        """The arguments of the `nudgeflow` command that runs it."""
        return ["stage", self.stage.name, "--request", str(self.request)]

    @property
    def resources(self) -> Resources:
        return self.pipeline.settings.executor.resources(self.stage.name)


class Running(Protocol):
    def wait(self, seconds: float) -> int | None:
        """The exit status, which is minus the signal's number after a kill. None if it still runs after that long."""

    def terminate(self) -> None:
        """Ask it to checkpoint and stop, without waiting."""

    def close(self) -> None:
        """Kill and remove whatever is left. Always called, once."""


class Executor(Protocol):
    def warm_up(self) -> None:
        """Begin whatever makes the first start quicker, without waiting for it."""

    def start(self, attempt: Attempt) -> Running: ...


class AttemptError(Exception):
    """The attempt failed or was stopped, for a reason that may pass."""


def supervise(executor: Executor, attempt: Attempt) -> int:
    """Returns the attempt's exit status. Its timeout and heartbeat count from when it has started."""
    name, timeout = attempt.stage.name, attempt.resources.timeout_seconds
    grace = attempt.pipeline.settings.executor.grace_seconds
    with closing(executor.start(attempt)) as running:
        try:
            status = _watch(running, attempt)
        except AttemptError:
            raise  # a stage that has hung cannot save a checkpoint
        except BaseException:
            running.terminate()
            print(f"{name}: stopping. Training saves a checkpoint first; Ctrl-C skips that.", file=sys.stderr)
            running.wait(grace)
            raise
        if status is None:
            running.terminate()  # training writes a checkpoint first
            if (status := running.wait(grace)) != 0:
                raise AttemptError(f"{name} was stopped after {timeout:g} s, its timeout_seconds.")
    return status or 0


def _watch(running: Running, attempt: Attempt) -> int | None:
    """The exit status, or None when the time is up."""
    timeout, silence_limit = attempt.resources.timeout_seconds, attempt.pipeline.settings.executor.heartbeat_seconds
    started = last_heard = time.monotonic()
    last_beat = None
    while (status := running.wait(POLL_SECONDS)) is None:
        # Only a change counts, since another machine's clock may have set the time.
        if (beat := _modified(heartbeat_path(attempt.request))) != last_beat:
            last_beat, last_heard = beat, time.monotonic()
        if time.monotonic() - last_heard > silence_limit:
            raise AttemptError(
                f"{attempt.stage.name} has hung: it showed no sign of work for {silence_limit:g} s "
                "(executor.heartbeat_seconds)."
            )
        if timeout and time.monotonic() - started > timeout:
            return None
    return status


def _modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def stage_variables(settings: Settings) -> dict[str, str]:
    """The environment variables that a stage needs and that are set here, with their values."""
    named = {*NO_TELEMETRY, *QUIET_LOGS, *named_variables(settings)}
    return {name: value for name, value in os.environ.items() if name in named or FORWARDED.fullmatch(name)}


def named_variables(settings: Settings) -> list[str]:
    """The environment variables that the settings name."""
    judges = [phase.judge for phase in settings.rl.phases if isinstance(phase.judge, LlmJudgeSettings)]
    sections = (settings.rewards, settings.evaluation_rewards)
    rubrics = [rewards.of(entry).rubric for rewards in sections for entry in rewards.entries]
    keys = [each.api_key_variable for each in (*judges, settings.distil, settings.rewards.rubric, *rubrics) if each]
    return list(dict.fromkeys([*settings.executor.environment, *filter(None, keys)]))


def require_servers() -> None:
    """Workers cannot reach the stores that are embedded in a workspace."""
    if not os.environ.get("PREFECT_API_URL"):
        raise InputError("The pool executor needs a Prefect server. Set PREFECT_API_URL, or executor.kind=process.")
    if not os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http"):
        raise InputError(
            "The pool executor needs an MLflow server. Set MLFLOW_TRACKING_URI to its http address, "
            "both where the flow runs and on every worker."
        )


def gpus_to_request(settings: Settings, stage: str) -> int:
    """How many GPUs the stage gets on each host of a pool."""
    chosen = settings.executor.resources(stage).gpus
    return settings.gpus_used(stage) if chosen is None else chosen


def require_gpus(settings: Settings, stage: str) -> None:
    """Fail if a requested GPU is unusable. `auto` would silently train on the CPU instead."""
    if not int(os.environ.get(GPUS_VARIABLE) or 0) or settings.compute.device != "auto" or not runs_model(stage):
        return
    import torch

    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        remedy = "Check the driver with `nvidia-smi`" if torch.version.cuda else "Use the GPU image"
        raise FatalError(
            f"A GPU was asked for, but torch {torch.__version__} cannot use one: {str(error).rstrip('.')}. {remedy}. "
            "To train on the CPU, set compute.device=cpu."
        ) from error

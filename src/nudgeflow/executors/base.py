"""An executor starts one attempt at a stage. Watching it is the supervisor's job, and retrying it is Prefect's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nudgeflow.config.executor import ExecutorSettings, Resources
from nudgeflow.pipeline.graph import Stage
from nudgeflow.pipeline.pipeline import Pipeline


@dataclass(frozen=True)
class Attempt:
    pipeline: Pipeline
    stage: Stage
    request: Path  # inside the workspace. The reply and the heartbeat appear beside it

    @property
    def arguments(self) -> list[str]:
        """Those of the `nudgeflow` command."""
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


def make_executor(settings: ExecutorSettings) -> Executor:
    if settings.kind == "docker":
        from nudgeflow.executors.docker.executor import DockerExecutor

        return DockerExecutor()
    if settings.kind == "pool":
        from nudgeflow.executors.pool.executor import PoolExecutor

        return PoolExecutor()
    from nudgeflow.executors.process import ProcessExecutor

    return ProcessExecutor()

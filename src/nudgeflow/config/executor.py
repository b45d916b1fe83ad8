"""Where stages run, with what resources, and how they are retried."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from nudgeflow.config.base import Section
from nudgeflow.config.pool import PoolSettings

GPU_KINDS = ("reward-model", "sft", "rl", "evaluate")


class Resources(Section):
    """What a stage is given. The `process` executor reads only the timeout."""

    image: str | None = None
    """The container image."""
    gpus: NonNegativeInt | None = None
    """How many GPUs to ask for."""
    memory: str | None = None
    """The container's memory limit, such as `32g`."""
    shared_memory: str | None = None
    """The size of the container's /dev/shm, such as `8g`."""
    timeout_seconds: PositiveFloat | None = None
    """An attempt that takes longer is stopped, and retried from its checkpoint."""


class ExecutorSettings(Section):
    kind: Literal["process", "docker", "pool"] = "process"
    """Where stages run: in child processes, in containers on this machine, or on Prefect work pools."""
    retries: NonNegativeInt = 3
    """Further attempts after a transient failure. Bad settings or data are never retried."""
    retry_delay_seconds: NonNegativeFloat = 2.0
    """The wait before the first retry. It doubles each time."""
    heartbeat_seconds: PositiveFloat = 1800.0
    """An attempt that shows no sign of work for this long has hung. It is killed and retried."""
    cpu: Resources = Resources()
    """The resources of the data stages, export, gate and register."""
    gpu: Resources = Resources()
    """The resources of the stages that run a model: reward-model, sft, rl and evaluate."""
    stages: dict[str, Resources] = Field(default_factory=dict)
    """Exceptions to those, for a kind of stage (`rl`) or for one stage (`rl:guided`)."""
    environment: list[str] = Field(default_factory=list)
    """The names of further environment variables to hand to containers."""
    pool: PoolSettings = Field(default_factory=PoolSettings)
    """The work pools, and the storage that their workers share."""

    def resources(self, stage: str) -> Resources:
        kind = stage.partition(":")[0]
        resources = self.gpu if kind in GPU_KINDS else self.cpu
        for name in (kind, stage):
            if exception := self.stages.get(name):
                resources = resources.model_copy(update=exception.model_dump(exclude_none=True))
        return resources

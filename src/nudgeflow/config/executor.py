"""Where stages run, with what resources, and how they are retried."""

import re
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, field_validator

from nudgeflow.config.base import Section

PoolType = Literal["process", "docker", "kubernetes"]
POOL_NAME = r"^\w[\w.-]*$"

CPU_KINDS = ("ingest", "validate", "prepare", "ratings", "start", "gate", "register")
GPU_KINDS = ("distil", "reward-model", "sft", "warm-start", "rl", "feedback", "export", "evaluate", "score")
TRAINING_KINDS = ("sft", "warm-start", "rl", "feedback")  # those that use `compute.processes` and `compute.hosts`
GRACE_SECONDS = 120
SHARED_MEMORY = "2g"  # Docker's 64m is too little for NCCL and vLLM


def runs_model(stage: str) -> bool:
    return stage.partition(":")[0] in GPU_KINDS


def trains(stage: str) -> bool:
    return stage.partition(":")[0] in TRAINING_KINDS


class PoolSettings(Section):
    type: PoolType = "process"
    """How a worker runs a stage: as its own child process, in a Docker container, or as a Kubernetes job."""
    cpu: str = Field(default="nudgeflow-cpu", pattern=POOL_NAME)
    """The work pool of the data stages, start, gate and register."""
    gpu: str = Field(default="nudgeflow-gpu", pattern=POOL_NAME)
    """The work pool of the stages that run a model."""
    storage: str | None = None
    """An fsspec URL, such as `s3://bucket/nudgeflow`, through which workers exchange outputs and checkpoints."""
    lost_worker_seconds: float = Field(default=300.0, ge=10)
    """A worker that has been silent for this long during a stage is lost, and another resumes the stage."""
    placement_seconds: float = Field(default=1800.0, ge=1)
    """How long a Kubernetes Job may wait for a node or for quota, before its attempt fails."""
    job_variables: dict[str, Any] = Field(default_factory=dict)
    """Values for the job template, such as `namespace` or `networks`. Prefect shows them, so put no secret here."""
    gpu_job_variables: dict[str, Any] = Field(default_factory=dict)
    """Further values for the GPU pool alone, such as `node_selector`."""

    @field_validator("storage")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        if url is not None and ("@" in url or "?" in url):
            raise ValueError("leave credentials out of the URL, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if url is not None and not url.partition("://")[2].strip("/"):
            raise ValueError("write a URL, such as s3://bucket/nudgeflow")
        return url


class ScheduleSettings(Section):
    revision: str | None = Field(default=None, pattern=r"^[^\s-]\S*$")
    """The git revision whose datasets a scheduled run fetches, such as `origin/main`. Unset, it reads data/."""
    commit: str | None = Field(default=None, pattern=r"^[0-9a-f]{40,64}$")
    """Read the datasets of this commit, given in full, in place of data/. A scheduled run sets it from `revision`."""


class Resources(Section):
    """What a stage is given. The `process` executor reads only the timeout."""

    image: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][\w.:/@-]*$")
    """The container image. For `docker` the default is `nudgeflow:gpu` with GPUs, and `nudgeflow:cpu` without."""
    gpus: NonNegativeInt | None = None
    """How many GPUs to ask for. By default a stage that runs a model gets all, or on a pool those it uses."""
    memory: str | None = None
    """The container's memory limit, such as `32g` or `512m`."""
    shared_memory: str | None = None
    """The size of the container's /dev/shm, such as `8g`. For `docker` the default is `2g`."""
    disk: str | None = None
    """The scratch space that a Kubernetes pod requests, such as `200g`."""
    timeout_seconds: PositiveFloat | None = None
    """An attempt that takes longer is stopped, and retried from its checkpoint."""

    @field_validator("memory", "shared_memory", "disk", mode="before")
    @classmethod
    def _read_size(cls, size: Any) -> str | None:
        """Docker and Kubernetes spell sizes differently. Take both, and keep Docker's."""
        if size is None:
            return None
        parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mg])i?b?", str(size).lower())
        if not parts or float(parts[1]) == 0:
            raise ValueError(f"{size!r} is not a size. Write a positive number and its unit, as in 512m or 32g")
        return parts[1] + parts[2]


class ExecutorSettings(Section):
    kind: Literal["process", "docker", "pool"] = "process"
    """Where stages run: in child processes, in containers on this machine, or on Prefect work pools."""
    retries: NonNegativeInt = 3
    """Further attempts after a transient failure. Bad settings or data are never retried."""
    retry_delay_seconds: NonNegativeFloat = 2.0
    """The wait before the first retry. It doubles each time."""
    heartbeat_seconds: PositiveFloat = 1800.0
    """An attempt that shows no sign of work for this long has hung. It is killed and retried."""
    grace_seconds: PositiveFloat = GRACE_SECONDS
    """The time that a stage gets to save its work when it is told to stop, as when its pod is evicted."""
    cpu: Resources = Resources()
    """The resources of the data stages, start, gate and register."""
    gpu: Resources = Resources()
    """The resources of the stages that run a model: those that train, export, evaluate and score."""
    stages: dict[str, Resources] = Field(default_factory=dict)
    """Exceptions to those, for a kind of stage (`rl`) or for one stage (`rl:guided`)."""
    environment: list[str] = Field(default_factory=list)
    """The names of further environment variables to hand to containers."""
    mounts: list[str] = Field(default_factory=list)
    """Further files and folders that `docker` containers may read and write, under the same paths."""
    security_options: list[str] = Field(default_factory=list)
    """Docker's `--security-opt` values for `docker` containers. The sandbox that grades code may need some."""
    pool: PoolSettings = Field(default_factory=PoolSettings)
    """The work pools, and the storage that their workers share."""

    @field_validator("stages")
    @classmethod
    def _known_stages(cls, stages: dict[str, Resources]) -> dict[str, Resources]:
        kinds = (*CPU_KINDS, *GPU_KINDS)
        for name in stages:
            if name not in kinds and not name.startswith("rl:"):
                raise ValueError(f"there is no stage {name!r}. Choose from: {', '.join(kinds)}, rl:PHASE")
        return stages

    @field_validator("environment")
    @classmethod
    def _names_only(cls, names: list[str]) -> list[str]:
        for position, name in enumerate(names):
            if not re.fullmatch(r"[A-Za-z_]\w*", name):  # not quoted in the message: it may hold a secret
                raise ValueError(f"entry {position} is not a variable's name. List the name, and export the value")
        return names

    def check_phases(self, phases: list[str]) -> None:
        stages = [f"rl:{phase}" for phase in phases]
        for name in self.stages:
            if name.startswith("rl:") and name not in stages:
                raise ValueError(f"executor.stages names {name!r}. The phases are: {', '.join(stages) or 'none'}")

    @property
    def retry_delays(self) -> list[float]:
        """Prefect repeats the last for any further retries."""
        return [self.retry_delay_seconds * 2**retry for retry in range(min(self.retries, 10))]

    def resources(self, stage: str) -> Resources:
        resources = self.gpu if runs_model(stage) else self.cpu
        for name in (stage.partition(":")[0], stage):
            if exception := self.stages.get(name):
                resources = resources.model_copy(update=exception.model_dump(exclude_none=True))
        return resources

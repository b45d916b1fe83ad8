"""Prefect work pools, and where scheduled runs find their data."""

from typing import Any, Literal

from pydantic import Field, field_validator

from nudgeflow.config.base import Section

PoolType = Literal["process", "docker", "kubernetes"]
POOL_NAME = r"^\w[\w.-]*$"


class PoolSettings(Section):
    type: PoolType = "process"
    """How a worker runs a stage: as its own child process, in a Docker container, or as a Kubernetes job."""
    cpu: str = Field(default="nudgeflow-cpu", pattern=POOL_NAME)
    """The work pool of the data stages, start, export, gate and register."""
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

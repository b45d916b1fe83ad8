"""Prefect work pools, and where scheduled runs find their data."""

from nudgeflow.config.base import Section


class PoolSettings(Section):
    cpu: str = "nudgeflow-cpu"
    """The work pool of the data stages, export, gate and register."""
    gpu: str = "nudgeflow-gpu"
    """The work pool of the stages that run a model."""
    storage: str | None = None
    """An fsspec URL, such as `s3://bucket/nudgeflow`, through which workers exchange outputs and checkpoints."""


class ScheduleSettings(Section):
    revision: str | None = None
    """The git revision whose datasets a scheduled run fetches, such as `origin/main`."""

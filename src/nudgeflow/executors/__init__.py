"""Where a stage runs: in a child process, in a container, or on a work pool."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nudgeflow.executors.base import Executor


def make_executor(kind: str) -> "Executor":
    """Each is imported only if it is chosen, since Docker's and Prefect's clients are slow to load."""
    if kind == "docker":
        from nudgeflow.executors.docker import DockerExecutor

        return DockerExecutor()
    if kind == "pool":
        from nudgeflow.executors.pool.executor import PoolExecutor

        return PoolExecutor()
    from nudgeflow.executors.process import ProcessExecutor

    return ProcessExecutor()

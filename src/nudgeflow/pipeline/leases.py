"""A run's lease on outputs in the cache, which keeps `nudgeflow gc` from removing them."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.system.files import read_json, write_json
from nudgeflow.workspace.repository import Workspace

GC_LOCK = "gc"


@dataclass(frozen=True)
class Lease:
    path: Path
    started: float
    keys: list[str] | None  # None claims every output
    live: bool


@contextmanager
def leasing(workspace: Workspace, pipeline: Pipeline | None = None) -> Iterator[None]:
    """Claims the pipeline's cached outputs, or else all of them, and whatever is made from now on.

    A run that fails leaves its claim behind, since it may be resumed.
    """
    path, started = workspace.state("leases") / f"{uuid.uuid4().hex}.json", time.time()

    def record() -> None:
        keys = [manifest.key for manifest in pipeline.finished.values()] if pipeline else None
        write_json(path, {"started": started, "keys": keys})

    with workspace.lock(path.stem):
        with workspace.lock(GC_LOCK):
            if pipeline:
                pipeline.find_all()
            record()
        try:
            yield
        except BaseException:
            record()
            raise
        path.unlink()


def read_leases(workspace: Workspace) -> Iterator[Lease]:
    for path in sorted(workspace.state("leases").glob("*.json")):
        try:
            yield Lease(path, **read_json(path), live=is_locked(workspace, path.stem))
        except FileNotFoundError:  # its run has just ended
            continue


def is_locked(workspace: Workspace, name: str) -> bool:
    try:
        with workspace.lock(name).acquire(timeout=0):
            return False
    except TimeoutError:
        return True

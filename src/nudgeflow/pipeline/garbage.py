"""Removes the stage outputs and registered weights that nothing needs any more."""

import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from nudgeflow.pipeline.leases import GC_LOCK, Lease, is_locked, read_leases
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.system.files import read_json
from nudgeflow.system.links import freed_bytes
from nudgeflow.tracking.promotion import expired_versions, remove_weights, stored_bytes
from nudgeflow.tracking.registry import LINEAGE, Registry
from nudgeflow.workspace.repository import Workspace

RESUMABLE_SECONDS = 7 * 24 * 3600  # how long a stopped run's work is kept for it


def collect_garbage(pipeline: Pipeline, dry_run: bool) -> dict[Path, int]:
    """The bytes that each removed path frees."""
    workspace = pipeline.workspace
    with workspace.lock(GC_LOCK):
        # Before the registry is read: a run that ends in between is then seen in one or the other.
        leases = list(read_leases(workspace))
        expired = [lease for lease in leases if not lease.live and _is_old(lease.path)]
        leases = [lease for lease in leases if lease not in expired]
        needed = _registered_keys(pipeline) | _current_keys(pipeline) | set(_keys_in_use(workspace))
        paths = [path for path in workspace.state("stages").glob("*/*") if _is_unneeded(path, needed, leases)]
        paths = [path for path in paths if not is_locked(workspace, path.stem)]
        found = freed_bytes(sorted([*paths, *_leftovers(workspace, leases)]))
        if not dry_run:
            for path in [*found, *(lease.path for lease in expired)]:
                _remove(path)
    return found


def expire_weights(pipeline: Pipeline, dry_run: bool, garbage: Iterable[Path] = ()) -> dict[int, int]:
    """The bytes freed by each version whose registered weights `retention` removes, once `garbage` is gone."""
    if not (policy := pipeline.settings.retention):
        return {}
    registry = Registry(pipeline.workspace, pipeline.settings.tracking.model_name)
    with registry.lock():  # a rollback would change which are protected
        expired = [
            each for each in expired_versions(registry, policy.versions) if each.facts.get("weights") != "removed"
        ]
        folders = {version.number: registry.local_weights(version.number) for version in expired}
        freed = freed_bytes([*filter(Path.exists, garbage), *filter(None, folders.values())])
        sizes = {
            version.number: freed[folder] if (folder := folders[version.number]) else stored_bytes(registry, version)
            for version in expired
        }
        for version in () if dry_run else expired:
            remove_weights(registry, version)
    return sizes


def _is_unneeded(path: Path, needed: set[str], leases: list[Lease]) -> bool:
    if path.suffix == ".work":
        return _is_old(path)
    made = path.stat().st_mtime
    for lease in leases:
        if lease.keys is None or path.name in lease.keys or (lease.live and made >= lease.started):
            return False
    return path.name not in needed


def _registered_keys(pipeline: Pipeline) -> set[str]:
    """Of every model in the registry, since --set may have given this workspace's runs any name."""
    registry = Registry(pipeline.workspace, pipeline.settings.tracking.model_name)
    policy = pipeline.settings.retention
    expired = {version.run_id for version in expired_versions(registry, policy.outputs)} if policy else set()
    kept = (version for version in registry.all_versions() if version.run_id not in expired)
    lineages = (registry.read(version.run_id, LINEAGE) for version in kept)
    return {stage["key"] for lineage in lineages for stage in lineage["stages"]}


def _current_keys(pipeline: Pipeline) -> set[str]:
    """What the next run would take from the cache."""
    pipeline.find_all()
    return {manifest.key for manifest in pipeline.finished.values()}


def _keys_in_use(workspace: Workspace) -> Iterator[str]:
    """The inputs of the stages under way, which may include cached outputs found after the lease was taken."""
    for request in workspace.state("tmp").glob("*/request.json"):
        with suppress(FileNotFoundError, ValueError):
            yield from read_json(request)["finished"].values()


def _leftovers(workspace: Workspace, leases: list[Lease]) -> Iterator[Path]:
    """The temporary files of killed commands, and old answers, of which `evaluate` keeps copies in its output."""
    if not any(lease.live for lease in leases):
        yield from filter(_is_old, [*workspace.state("tmp").iterdir(), *workspace.state("answers").iterdir()])


def _is_old(path: Path) -> bool:
    with suppress(FileNotFoundError):
        changed = max(each.lstat().st_mtime for each in (path, *path.rglob("*")))
        return time.time() - changed > RESUMABLE_SECONDS
    return False  # a running stage is changing it


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

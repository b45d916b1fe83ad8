"""Which versions `retention` lets go of, and the removal of their weights from the registry."""

from collections.abc import Sequence

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from nudgeflow.tracking.promotion import restorable
from nudgeflow.tracking.registry import LINEAGE, Registry, Version

WEIGHTS_FOLDER = "artifacts"  # within a logged model


def expired_versions(registry: Registry, keep: int) -> list[Version]:
    """This model's versions, less the newest `keep` and those that are protected."""
    own = registry.versions()[::-1]
    protected = _protected(registry, own)
    return [version for version in own[keep:] if version.number not in protected]


def _protected(registry: Registry, versions: Sequence[Version]) -> set[int]:
    numbers, champion = set(registry.aliases().values()), registry.champion()
    if champion and (predecessor := restorable(registry, champion)):
        numbers.add(predecessor.number)
    # Once another version has the alias, one that waits can no longer be approved.
    rival = str(champion.number) if champion else "base"
    numbers |= {each.number for each in versions if each.is_awaiting and each.facts["judged_against"] == rival}
    lineages = [registry.read(each.run_id, LINEAGE) for each in versions if each.number in numbers]
    return numbers | {each["started_from"]["version"] for each in lineages if each.get("started_from")}


def stored_bytes(registry: Registry, version: Version) -> int:
    store = get_artifact_repository(registry.client.get_model_version_download_uri(version.name, str(version.number)))
    folders = store.list_artifacts(WEIGHTS_FOLDER)
    return sum(file.file_size or 0 for folder in folders for file in store.list_artifacts(folder.path))


def remove_weights(registry: Registry, version: Version) -> None:
    """The version stays, with its scores, lineage and report."""
    registry.note(version, weights="removing")  # first, so that nobody is given half a model
    location = registry.client.get_model_version_download_uri(version.name, str(version.number))
    get_artifact_repository(location).delete_artifacts(WEIGHTS_FOLDER)
    registry.note(version, weights="removed")

"""Which versions `retention` lets go of, and the removal of their weights from the registry."""

from collections.abc import Sequence

from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from nudgeflow.tracking.lineage import LINEAGE
from nudgeflow.tracking.registry import WEIGHTS_TAG, Registry

WEIGHTS_FOLDER = "artifacts"  # within a logged model


def expired_versions(registry: Registry, keep: int) -> list[ModelVersion]:
    """This model's versions, less the newest `keep` and those that are protected."""
    own = [version for version in registry.all_versions() if version.name == registry.name]
    own.sort(key=lambda version: -int(version.version))
    protected = _protected(registry, own) if own else set()
    return [version for version in own[keep:] if str(version.version) not in protected]


def _protected(registry: Registry, versions: Sequence[ModelVersion]) -> set[str]:
    numbers = {str(number) for number in registry.client.get_registered_model(registry.name).aliases.values()}
    champion = registry.champion()
    predecessor = champion.tags.get("judged_against") if champion else None
    for version in versions:
        # Once another version has the alias, one that waits can no longer be approved.
        rival = str(champion.version) if champion else "base"
        waits = version.tags.get("approval") == "awaiting" and version.tags.get("judged_against") == rival
        if waits or str(version.version) == predecessor:
            numbers.add(str(version.version))
    lineages = [registry.read(str(each.run_id), LINEAGE) for each in versions if str(each.version) in numbers]
    return numbers | {str(each["started_from"]["version"]) for each in lineages if each.get("started_from")}


def stored_bytes(registry: Registry, version: ModelVersion) -> int:
    store = get_artifact_repository(registry.client.get_model_version_download_uri(version.name, version.version))
    folders = store.list_artifacts(WEIGHTS_FOLDER)
    return sum(file.file_size or 0 for folder in folders for file in store.list_artifacts(folder.path))


def remove_weights(registry: Registry, version: ModelVersion) -> None:
    """The version stays, with its scores, lineage and report."""
    registry.tag(version, WEIGHTS_TAG, "removing")  # first, so that nobody is given half a model
    location = registry.client.get_model_version_download_uri(version.name, version.version)
    get_artifact_repository(location).delete_artifacts(WEIGHTS_FOLDER)
    registry.tag(version, WEIGHTS_TAG, "removed")

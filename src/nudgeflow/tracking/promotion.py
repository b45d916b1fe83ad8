"""Moves the champion's alias, for the gate or for a person, and removes the weights that `retention` has expired."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from nudgeflow.errors import InputError
from nudgeflow.evaluation.verdict import AWAITING
from nudgeflow.tracking.pages import with_reason
from nudgeflow.tracking.registry import ALIAS, CHALLENGER, LINEAGE, WEIGHTS_FOLDER, Registry, Version
from nudgeflow.tracking.registry_state import read_registry_state


def set_champion(registry: Registry, version: Version) -> Version:
    """The caller holds the registry's lock. If this is interrupted, it can be repeated."""
    champion = registry.champion()
    if champion is None or champion.number != version.number:
        with registry.weights(version.number):  # which checks their hash
            registry.set_facts(version, replaced=str(champion.number) if champion else "base")
            registry.set_alias(ALIAS, version.number)
    if registry.aliases().get(CHALLENGER) == version.number:
        registry.set_alias(CHALLENGER, None)
    return registry.set_facts(version, decision="promoted", rolled_back="")


def set_reason(registry: Registry, version: Version, reason: str, **facts: str) -> Version:
    """Give a version a new reason, on its page too."""
    page = registry.client.get_model_version(registry.name, str(version.number)).description or ""
    registry.client.update_model_version(registry.name, str(version.number), with_reason(page, reason))
    return registry.set_facts(version, reason=reason, **facts)


def promote(registry: Registry, reference: str, person: str, reason: str) -> Version:
    """Make a version the champion, whatever the gate said."""
    with registry.lock():
        version = _record_reviewer(registry, registry.own_version(reference), person)
        said = version.facts.get("gate_reason") or version.facts["reason"]
        version = _promote_by_hand(registry, version)
        told = f"Promoted by {person} ({reason}). Before that: {said}"
        return set_reason(registry, version, told, gate_reason=said, approval="promoted")


def approve(registry: Registry, reference: str | None, person: str) -> Version:
    """Give a waiting version the alias. Without a reference, there must be just one to choose."""
    with registry.lock():
        version = _waiting_version(registry, reference)
        if version.facts["weights_sha256"] in read_registry_state(registry)["rolled_back"]:
            raise InputError(f"The weights of version {version.number} were rolled back. Decline it.")
        if not _verdict_holds(version, registry.champion()):
            unpin(registry, version)
            raise InputError(
                f"The champion has changed since version {version.number} was judged, so it cannot be approved. "
                "`nudgeflow run`, with the data and settings that made it, now compares its weights with the present "
                "champion. `nudgeflow promote` needs no verdict."
            )
        version = _promote_by_hand(registry, _record_reviewer(registry, version, person))
        return _close_review(registry, version, "approved", f"Promoted with the approval of {person}")


def decline(registry: Registry, reference: str | None, person: str, reason: str) -> Version:
    with registry.lock():
        version = _waiting_version(registry, reference)
        if registry.aliases().get(ALIAS) == version.number:
            raise InputError(f"Version {version.number} is the champion. `nudgeflow rollback` withdraws it.")
        return _close_review(
            registry, _record_reviewer(registry, version, person), "declined", f"Declined by {person} ({reason})"
        )


def roll_back(registry: Registry) -> tuple[int, int]:
    """Give the alias back to the version that the champion took it from. Returns both their numbers."""
    with registry.lock():
        if (champion := registry.champion()) is None:
            raise InputError(f"{registry.name} has no champion to roll back. `nudgeflow run` may promote one.")
        restored = previous_champion(registry, champion)
        if restored is None:
            raise InputError(
                f"Version {champion.number} is the first champion, so there is none to restore. "
                "`nudgeflow promote VERSION --reason TEXT` puts any other version in its place."
            )
        with registry.weights(restored.number):
            registry.set_facts(champion, rolled_back="true", holds=str(restored.number))
            registry.set_alias(ALIAS, restored.number)
        challenger = registry.aliases().get(CHALLENGER)
        if challenger not in [each["version"] for each in read_registry_state(registry)["challengers"]]:
            registry.set_alias(CHALLENGER, None)
    return champion.number, restored.number


def withdraw_challenger(registry: Registry, number: int, reason: str) -> None:
    """Does nothing if that version is no longer the challenger."""
    with registry.lock():
        if registry.aliases().get(CHALLENGER) == number:
            set_reason(registry, registry.resolve(str(number)), f"Withdrawn: {reason}.", outcome="worse")
            registry.set_alias(CHALLENGER, None)


def previous_champion(registry: Registry, champion: Version) -> Version | None:
    """The last champion before this one that has not been rolled back itself."""
    version, met = champion, {str(champion.number)}
    while version.predecessor.isdigit() and version.predecessor not in met:
        met.add(version.predecessor)
        if not (version := registry.resolve(version.predecessor)).is_rolled_back:
            return version
    return None


def lift_hold(registry: Registry) -> None:
    """A person has chosen the champion, so the gate may promote again."""
    for version in registry.versions():
        if version.is_rolled_back and version.facts.get("holds") != "":
            registry.set_facts(version, holds="")


def unpin(registry: Registry, version: Version) -> None:
    """The next run with its data and settings judges its weights anew."""
    if pin := version.facts.get("pin"):
        (registry.workspace.state("pins") / Path(pin).name).unlink(missing_ok=True)


def _promote_by_hand(registry: Registry, version: Version) -> Version:
    version = set_champion(registry, version)
    lift_hold(registry)
    return version


def _waiting_version(registry: Registry, reference: str | None) -> Version:
    if reference is not None:
        version = registry.own_version(reference)
        if not version.is_awaiting:
            raise InputError(f"Version {version.number} is not awaiting approval. {version.facts['reason']}")
        return version
    waiting, champion = [each for each in registry.versions() if each.is_awaiting], registry.champion()
    if not waiting:
        raise InputError(
            f"No version of {registry.name} is awaiting approval. Runs wait if gate.require_approval is set."
        )
    # Do not default to the newest, as a scheduled run may have added it since the person looked.
    choices = [version for version in waiting if _verdict_holds(version, champion)] or waiting
    if len(choices) > 1:
        lines = [f"  {each.number}. {each.facts['reason']}" for each in choices]
        raise InputError("\n".join(["Several versions are awaiting approval. Name one:", *lines]))
    return choices[0]


def _verdict_holds(version: Version, champion: Version | None) -> bool:
    # It has the alias itself if an approval was cut short.
    return (str(champion.number) if champion else "base") in (version.facts["judged_against"], str(version.number))


def _record_reviewer(registry: Registry, version: Version, person: str) -> Version:
    """Call this before the alias moves, so that every move has a reviewer on record."""
    return registry.set_facts(version, reviewed_by=person, reviewed_at=datetime.now(UTC).isoformat(timespec="seconds"))


def _close_review(registry: Registry, version: Version, approval: str, outcome: str) -> Version:
    """Call this last, so that an interrupted command can be repeated."""
    return set_reason(registry, version, version.facts["reason"].replace(AWAITING, outcome, 1), approval=approval)


def expired_versions(registry: Registry, keep: int) -> list[Version]:
    """This model's versions, less the newest `keep` and those that are protected."""
    own = registry.versions()[::-1]
    protected = _protected(registry, own)
    return [version for version in own[keep:] if version.number not in protected]


def _protected(registry: Registry, versions: Sequence[Version]) -> set[int]:
    numbers, champion = set(registry.aliases().values()), registry.champion()
    if champion and (predecessor := previous_champion(registry, champion)):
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
    registry.set_facts(version, weights="removing")  # first, so that nobody is given half a model
    location = registry.client.get_model_version_download_uri(version.name, str(version.number))
    # MLflow's client can delete only a whole logged model, which would take the version's metrics with it.
    get_artifact_repository(location).delete_artifacts(WEIGHTS_FOLDER)
    registry.set_facts(version, weights="removed")

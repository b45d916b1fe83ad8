"""A person's decision on a version that passed the gate under `gate.require_approval`."""

from datetime import UTC, datetime
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from nudgeflow.evaluation.gate import AWAITING
from nudgeflow.report.markdown import escape
from nudgeflow.system.errors import InputError
from nudgeflow.tracking.registry import Registry, Standing


def awaiting_tags(pin: Path) -> dict[str, str]:
    """For a new version that waits. `pin` is the file that holds it to the champion that it was judged against."""
    return {"approval": "awaiting", "pin": pin.name}


def approve(registry: Registry, reference: str | None, person: str) -> ModelVersion:
    """Give a waiting version the alias. Without a reference, there must be just one to choose."""
    with registry.lock():
        standing = registry.standing()
        version = _waiting_version(registry, reference, standing)
        if version.tags["weights_sha256"] in standing["rolled_back"]:
            raise InputError(f"The weights of version {version.version} were rolled back. Decline it.")
        if not _verdict_holds(version, standing):
            raise _reopen(registry, version)
        _sign(registry, version, person)  # first, so that the alias never moves in nobody's name
        registry.promote(version)
        registry.tag(version, "decision", "promoted")
        return _close(registry, version, "approved", f"Promoted with the approval of {person}")


def decline(registry: Registry, reference: str | None, person: str, reason: str) -> ModelVersion:
    with registry.lock():
        standing = registry.standing()
        version = _waiting_version(registry, reference, standing)
        if _champion(standing) == str(version.version):
            raise InputError(f"Version {version.version} is the champion. `nudgeflow rollback` withdraws it.")
        _sign(registry, version, person)
        return _close(registry, version, "declined", f"Declined by {person} ({reason})")


def _waiting_version(registry: Registry, reference: str | None, standing: Standing) -> ModelVersion:
    if reference is not None:
        version = registry.resolve(reference)
        if version.tags.get("approval") != "awaiting":
            reason = version.tags.get("reason", "nudgeflow did not register it.")
            raise InputError(f"Version {version.version} is not awaiting approval. {reason}")
        return version
    waiting = registry.tagged("approval", "awaiting")
    if not waiting:
        raise InputError(
            f"No version of {registry.name} is awaiting approval. Runs wait if gate.require_approval is set."
        )
    # Never just the newest: a night may have added one since the person looked.
    choices = [version for version in waiting if _verdict_holds(version, standing)] or waiting
    if len(choices) > 1:
        lines = [f"  {each.version}. {each.tags['reason']}" for each in sorted(choices, key=lambda v: int(v.version))]
        raise InputError("\n".join(["Several versions are awaiting approval. Name one:", *lines]))
    return choices[0]


def _champion(standing: Standing) -> str:
    """As the tag `judged_against` spells it."""
    return str(standing["champion"]["version"]) if standing["champion"] else "base"


def _verdict_holds(version: ModelVersion, standing: Standing) -> bool:
    # It has the alias itself if an approval was cut short.
    return _champion(standing) in (version.tags["judged_against"], str(version.version))


def _reopen(registry: Registry, version: ModelVersion) -> InputError:
    (registry.workspace.state("pins") / Path(version.tags["pin"]).name).unlink(missing_ok=True)
    return InputError(
        f"The champion has changed since version {version.version} was judged, so it cannot be approved. "
        "`nudgeflow run`, with the data and settings that made it, now compares its weights with the present champion."
    )


def _sign(registry: Registry, version: ModelVersion, person: str) -> None:
    registry.tag(version, "reviewed_by", person)
    registry.tag(version, "reviewed_at", datetime.now(UTC).isoformat(timespec="seconds"))


def _close(registry: Registry, version: ModelVersion, approval: str, outcome: str) -> ModelVersion:
    description = (version.description or "").replace(AWAITING, escape(outcome), 1)
    registry.client.update_model_version(registry.name, version.version, description)
    registry.tag(version, "reason", version.tags["reason"].replace(AWAITING, outcome, 1))
    registry.tag(version, "approval", approval)  # last, so that a command cut short can be repeated
    return registry.resolve(str(version.version))

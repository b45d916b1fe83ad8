"""All that the gate knows of the registry. Its decision is valid only while this stays the same."""

from collections.abc import Sequence
from typing import TypedDict

from nudgeflow.errors import InputError
from nudgeflow.tracking.registry import ALIAS, CHALLENGER, Registry, Version

LEDGER = "ledger.json"
MOST_CHALLENGERS = 3  # in one run. There are several only after a rollback


class Entry(TypedDict):
    version: int
    run_id: str
    model_digest: str


class RegistryState(TypedDict):
    champion: Entry | None
    challengers: list[Entry]
    ledger_run: str | None  # of the newest version that a gate judged
    rolled_back: list[str]  # the hashes of weights that a person has withdrawn
    on_hold: bool  # after a rollback, until a person promotes a version


def read_registry_state(registry: Registry, without: int | None = None) -> RegistryState:
    """`without` is a version to ignore, for the run that has just registered it."""
    versions, aliases = [each for each in registry.versions() if each.number != without], registry.aliases()
    champion = registry.champion()
    if champion and not champion.is_ours:
        raise InputError(f"nudgeflow did not register {registry.name}@{ALIAS}. Set another tracking.model_name.")
    withdrawn = [each for each in versions if each.is_rolled_back]
    challengers = [each for each in versions if each.number == aliases.get(CHALLENGER)]
    challengers += [each for each in reversed(versions) if is_reopened(each, withdrawn) and each not in challengers]
    challengers = [each for each in challengers if each != champion and _may_challenge(each, withdrawn)]
    judged = [each for each in versions if each.facts.get("has_ledger") and each.facts["decision"] != "superseded"]
    holder = str(champion.number) if champion else "base"
    return {
        "champion": _entry(champion) if champion else None,
        "challengers": [_entry(each) for each in challengers[:MOST_CHALLENGERS]],
        "ledger_run": judged[-1].run_id if judged else None,
        "rolled_back": sorted({each.facts["weights_sha256"] for each in withdrawn}),
        "on_hold": any(holder in (each.facts.get("holds", each.predecessor), str(each.number)) for each in withdrawn),
    }


def is_reopened(version: Version, withdrawn: Sequence[Version]) -> bool:
    """Whether it was last judged against a champion that has since been rolled back."""
    lost_to = version.facts.get("judged_against")
    is_out = version.facts["decision"] == "kept" and _may_challenge(version, withdrawn)
    return is_out and any(lost_to == str(each.number) for each in withdrawn)


def _may_challenge(version: Version, withdrawn: Sequence[Version]) -> bool:
    facts = version.facts
    is_tainted = any(
        facts["weights_sha256"] == each.facts["weights_sha256"] or facts.get("started_from") == str(each.number)
        for each in withdrawn
    )
    return version.has_weights and facts.get("approval") != "declined" and not (is_tainted or facts.get("erased"))


def _entry(version: Version) -> Entry:
    return {"version": version.number, "run_id": version.run_id, "model_digest": version.facts["model_digest"]}

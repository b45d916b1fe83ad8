"""Where a model version came from. It is stored with the version, so the registry alone can answer."""

from shlex import quote
from typing import Any

from nudgeflow.system.errors import InputError
from nudgeflow.tracking.registry import LINEAGE, Registry, Version

# Files of the version's run.
REPRODUCTION = "reproduce.txt"
ROLLOUTS = "rollouts.json"

DATASET_TAG = "dataset."


def training_facts(lineage: dict[str, Any]) -> dict[str, str]:
    """What a version was trained on and from."""
    trained_on = [dataset for dataset in lineage["datasets"] if dataset["role"] != "benchmark"]
    tags = {DATASET_TAG + dataset["name"]: dataset["dvc_hash"] or dataset["revision"] for dataset in trained_on}
    return tags | ({"started_from": str(lineage["started_from"]["version"])} if lineage["started_from"] else {})


def read_lineage(registry: Registry, reference: str) -> dict[str, Any]:
    """`reference` is an alias or a version number."""
    version = registry.resolve(reference)
    if not version.is_ours:
        raise InputError(f"nudgeflow did not register version {version.number} of {registry.name}: it has no lineage.")
    lineage = registry.read(version.run_id, LINEAGE)
    then, now = lineage["tracking_uri"], registry.workspace.tracking_uri
    if then.startswith("sqlite:") and now.startswith("sqlite:"):  # the embedded store moves with its workspace
        lineage["reproduce"] = lineage["reproduce"].replace(quote(then), quote(now))
    return {"model": _model(version), **lineage}


def dataset_uses(registry: Registry) -> list[dict[str, Any]]:
    """Each dataset that each version in the store was trained on, itself or `through` a version that it began as."""
    versions = registry.all_versions()
    aliases = {name: registry.client.get_registered_model(name).aliases for name in {each.name for each in versions}}
    known: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}
    uses = []
    for version in versions:
        number, parent = str(version.number), version.facts.get("started_from", "")
        inherited = known.get((version.name, parent), {})
        datasets = {name: use | {"through": use["through"] or int(parent)} for name, use in inherited.items()}
        for tag, dataset_version in version.facts.items():
            if (name := tag.removeprefix(DATASET_TAG)) != tag:
                datasets[name] = {"dataset": name, "dataset_version": dataset_version, "through": None}
        known[version.name, number] = datasets
        own = [alias for alias, holder in aliases[version.name].items() if str(holder) == number]
        uses += [_model(version) | {"aliases": own} | use for use in datasets.values()]
    return uses


def _model(version: Version) -> dict[str, Any]:
    model = {"name": version.name, "version": version.number, "rolled_back": version.is_rolled_back}
    reviewed = [key for key in ("reviewed_by", "reviewed_at") if key in version.facts]
    return model | {key: version.facts[key] for key in ("weights_sha256", "decision", "reason", *reviewed)}


def score_history(registry: Registry, most: int) -> list[dict[str, Any]]:
    """The newest versions, each with its score on the holdout of its own time."""
    return [
        {"version": each.number, "status": each.status, "score": _score(registry, each), "gain": each.facts.get("gain")}
        for each in registry.versions()[-most:]
    ]


def _score(registry: Registry, version: Version) -> float | None:
    if "score" in version.facts:
        return float(version.facts["score"]) if version.facts["score"] else None
    stages = registry.read(version.run_id, LINEAGE)["stages"]  # an earlier format has it only among the metrics
    runs = [registry.client.get_run(stage["mlflow_run_id"]) for stage in stages if stage["name"] == "evaluate"]
    return runs[0].data.metrics.get("holdout/models/final/score") if runs else None

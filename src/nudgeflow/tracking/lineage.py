"""Where a model version came from. It is stored with the version, so the registry alone can answer."""

from shlex import quote
from typing import Any

from mlflow.entities.model_registry import ModelVersion

from nudgeflow.system.errors import InputError
from nudgeflow.tracking.registry import Registry

# Files of the version's run.
LINEAGE = "lineage.json"
REPRODUCTION = "reproduce.txt"
ROLLOUTS = "rollouts.json"

DATASET_TAG = "dataset."


def training_tags(lineage: dict[str, Any]) -> dict[str, str]:
    """A version's tags for what it was trained on and from."""
    trained_on = [dataset for dataset in lineage["datasets"] if dataset["role"] != "benchmark"]
    tags = {DATASET_TAG + dataset["name"]: dataset["dvc_hash"] or dataset["revision"] for dataset in trained_on}
    return tags | ({"started_from": str(lineage["started_from"]["version"])} if lineage["started_from"] else {})


def read_lineage(registry: Registry, reference: str) -> dict[str, Any]:
    """`reference` is an alias or a version number."""
    version = registry.resolve(reference)
    if "gate_key" not in version.tags:
        raise InputError(f"nudgeflow did not register version {version.version} of {registry.name}: it has no lineage.")
    lineage = registry.read(str(version.run_id), LINEAGE)
    then, now = lineage["tracking_uri"], registry.workspace.tracking_uri
    if then.startswith("sqlite:") and now.startswith("sqlite:"):  # the embedded store moves with its workspace
        lineage["reproduce"] = lineage["reproduce"].replace(quote(then), quote(now))
    return {"model": _model(version), **lineage}


def dataset_uses(registry: Registry) -> list[dict[str, Any]]:
    """Each dataset that each version in the store was trained on, itself or `through` a version that it began as."""
    versions = sorted(registry.all_versions(), key=lambda version: (version.name, int(version.version)))
    aliases = {name: registry.client.get_registered_model(name).aliases for name in {each.name for each in versions}}
    known: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}
    uses = []
    for version in versions:
        number, parent = str(version.version), version.tags.get("started_from", "")
        inherited = known.get((version.name, parent), {})
        datasets = {name: use | {"through": use["through"] or int(parent)} for name, use in inherited.items()}
        for tag, dataset_version in version.tags.items():
            if (name := tag.removeprefix(DATASET_TAG)) != tag:
                datasets[name] = {"dataset": name, "dataset_version": dataset_version, "through": None}
        known[version.name, number] = datasets
        own = [alias for alias, holder in aliases[version.name].items() if str(holder) == number]
        uses += [_model(version) | {"aliases": own} | use for use in datasets.values()]
    return uses


def _model(version: ModelVersion) -> dict[str, Any]:
    model = {"name": version.name, "version": int(version.version), "rolled_back": "rolled_back" in version.tags}
    return model | {key: version.tags[key] for key in ("weights_sha256", "decision", "reason")}

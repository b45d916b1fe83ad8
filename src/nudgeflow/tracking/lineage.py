"""Where a model version came from. It is stored with the version, so the registry alone can answer."""

from collections.abc import Mapping
from importlib.metadata import version as installed_version
from shlex import quote
from typing import Any

from mlflow.entities.model_registry import ModelVersion

from nudgeflow.config.data import DataSettings
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.store import Manifest
from nudgeflow.system.errors import InputError
from nudgeflow.system.redaction import public
from nudgeflow.tracking.registry import Registry
from nudgeflow.tracking.reproduction import reproduction
from nudgeflow.tracking.runs import PREFECT_TAG, StageRun
from nudgeflow.tracking.tracker import PARENT_TAG
from nudgeflow.workspace.repository import Workspace

# Files of the version's run.
LINEAGE = "lineage.json"
REPRODUCTION = "reproduce.txt"
ROLLOUTS = "rollouts.json"

DATASET_TAG = "dataset."


def trace(pipeline: Pipeline, run: StageRun, key: str) -> dict[str, Any]:
    """`run` and `key` are those of the register stage, which has no manifest yet."""
    settings, finished = pipeline.settings, pipeline.finished
    manifests = [finished[stage.name] for stage in pipeline.stages[:-1]]
    models = {
        name: fingerprint
        for stage, manifest in zip(pipeline.stages, manifests, strict=False)
        for (name, _), fingerprint in zip(stage.models, manifest.ingredients["models"], strict=True)
    }
    register = {"name": "register", "key": key, "mlflow_run_id": run.id, "cached": False}
    register |= {"mlflow_experiment_id": run.tracker.experiment_id, "image": run.tags.get("nudgeflow.image")}
    datasets = finished["ingest"].result["datasets"]
    start = finished["start"].result if "start" in finished else None
    lineage = {
        "base_model": {"name": settings.model.name, "fingerprint": models.pop(settings.model.name)},
        "started_from": start if start and "version" in start else None,
        "shipped": finished["export"].result["shipped"],
        "precision": finished["export"].result["precision"],
        "other_models": [{"name": name, "fingerprint": fingerprint} for name, fingerprint in models.items()],
        "plugins": {path: sha for manifest in manifests for path, sha in manifest.plugin_files.items()},
        "plugin_modules": {name: sha for manifest in manifests for name, sha in manifest.plugin_modules.items()},
        "libraries": {manifest.stage: manifest.ingredients["libraries"] for manifest in manifests},
        "datasets": [_dataset(dataset, settings.data, finished["validate"]) for dataset in datasets],
        **_git_state(pipeline.workspace, run.tags),
        "nudgeflow_version": installed_version("nudgeflow"),
        "stages": [*(_stage(manifest, run.tags.get(PARENT_TAG)) for manifest in manifests), register],
        "tracking_uri": pipeline.workspace.tracking_uri,
        "mlflow_run_id": run.tags.get(PARENT_TAG),
        "prefect_flow_run_id": run.tags.get(PREFECT_TAG),
        "prefect_flow_run_url": run.tags.get("prefect.flow_run_url"),
        "params": pipeline.params,
        "settings": settings.model_dump(mode="json"),
    }
    lineage = public(lineage)
    return lineage | {"reproduce": reproduction(lineage, finished["export"].result["weights_sha256"])}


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


def _dataset(ingested: dict[str, Any], data: DataSettings, validated: Manifest) -> dict[str, Any]:
    name = ingested["name"]
    role = "train" if name in data.train_names else "sft" if name == data.sft else "benchmark"
    # The dataset's own page, as the links in the index lead nowhere inside MLflow's viewer.
    folder = f"data_docs/validations/{name.replace('.', '_')}/validate/"
    page = next((file for file in validated.files if file.startswith(folder)), "data_docs/index.html")
    return ingested | {"role": role, "validation_report": page}


def _stage(manifest: Manifest, parent_run_id: str | None) -> dict[str, Any]:
    stored = manifest.model_dump(include={"key", "mlflow_run_id", "mlflow_experiment_id", "image"})
    return {"name": manifest.stage, **stored, "cached": manifest.parent_run_id != parent_run_id}


def _git_state(workspace: Workspace, tags: Mapping[str, str]) -> dict[str, Any]:
    """Under a flow, as it was when the flow started: this stage may run where there is no repository."""
    if PARENT_TAG in tags:
        commit, dirty = tags.get("mlflow.source.git.commit"), tags.get("nudgeflow.git_dirty") == "true"
    else:
        commit, dirty = workspace.git("rev-parse", "HEAD"), bool(workspace.git("status", "--porcelain"))
    return {"git_commit": commit, "git_dirty": dirty}

"""Where a model version came from, and the commands that make it again. Both are stored with the version."""

import copy
import io
import json
import re
from shlex import join, quote
from typing import Any

from ruamel.yaml import YAML

from nudgeflow.errors import InputError
from nudgeflow.redaction import MASK
from nudgeflow.tracking.registry import LINEAGE, Registry, Version

# Files of the version's run.
REPRODUCTION = "reproduce.txt"
ROLLOUTS = "rollouts.json"

DATASET_TAG = "dataset."


def reproduction(lineage: dict[str, Any], weights_sha256: str) -> str:
    """Shell commands that make the weights again. They stop at the export, so nothing is registered or promoted."""
    # A `start` that found no champion is no stage of the pinned settings.
    stages = [stage["name"] for stage in lineage["stages"] if stage["name"] != "start" or lineage["started_from"]]
    lines = [
        "(",  # so that pasting it neither moves on after a failure nor ends the user's shell
        "set -e",
        *(f"# {caveat}" for caveat in _caveats(lineage)),
        *(["git stash", f"git checkout --detach {quote(lineage['git_commit'])}"] if lineage["git_commit"] else []),
        "cat > params.yaml <<'END'",  # no line of a mapping in YAML is a bare END
        _yaml(_pinned_params(lineage)),
        "END",
        *_reach_registry(lineage),
        *_restore_datasets(lineage["datasets"]),
        f'for stage in {join(stages[: stages.index("export")])}; do nudgeflow stage "$stage"; done',
        f'cat "$(nudgeflow stage export)"/*.safetensors | sha256sum | grep {weights_sha256}',
        ")",
    ]
    return "\n".join(lines) + "\n"


def _caveats(lineage: dict[str, Any]) -> list[str]:
    """What the commands cannot restore."""
    caveats = [f"Needs nudgeflow {lineage['nudgeflow_version']}."]
    if lineage["git_dirty"]:
        files = lineage["plugins"] | lineage.get("plugin_modules", {})
        caveats += [f"Needs the file of {path} with SHA-256 {sha}." for path, sha in files.items()]
    if MASK in json.dumps(lineage["params"]):
        caveats.append(f"Where the settings below have {MASK}, text that looked like a secret was masked. Put it back.")
    if lineage.get("teacher"):
        caveats.append("Needs the answers in .nudgeflow/teacher. Without them, the teacher is asked again.")
    caveats += [f"Needs {model['name']} at {model['fingerprint']}." for model in lineage["other_models"]]
    return [" ".join(caveat.split()) for caveat in caveats]


def _pinned_params(lineage: dict[str, Any]) -> dict[str, Any]:
    """With commits in place of branches and a version in place of an alias, as those may have moved."""
    params = copy.deepcopy(lineage["params"])
    params.pop("schedule", None)  # it would fetch the data anew, and the commands name that by hash
    if re.fullmatch(r"[0-9a-f]{40}", commit := lineage["base_model"]["fingerprint"]):
        params.setdefault("model", {})["revision"] = commit
    if "start_from" in params.get("model", {}):
        params["model"]["start_from"] = lineage["started_from"]["version"] if lineage["started_from"] else "base"
    _drop_unused_names(params, {dataset["name"] for dataset in lineage["datasets"]})
    for dataset in lineage["datasets"]:
        source = params["data"].get("sources", {}).get(dataset["name"], {})
        if source.get("revision"):
            source["revision"] = dataset["revision"]
    return params


def _drop_unused_names(params: dict[str, Any], used: set[str]) -> None:
    """The commands restore only the run's own datasets, and settings that name any other would be refused."""
    for section, key in (("rewards", "graders"), ("evaluation", "graders"), ("data", "sources")):
        if named := params.get(section, {}).get(key):
            params[section][key] = {name: value for name, value in named.items() if name in used}
    params["data"].pop("expectations", None)  # they only check, and these data have passed


def _reach_registry(lineage: dict[str, Any]) -> list[str]:
    """A version that started from another needs that one's weights."""
    export = f'test -n "$MLFLOW_TRACKING_URI" || export MLFLOW_TRACKING_URI={quote(lineage["tracking_uri"])}'
    return [export] if lineage["started_from"] else []


def _restore_datasets(datasets: list[dict[str, Any]]) -> list[str]:
    hashes = {dataset["name"]: dataset["dvc_hash"] for dataset in datasets if dataset["dvc_hash"]}
    if not hashes:
        return []
    lines = ["mkdir -p data"]
    for name, dvc_hash in hashes.items():
        pointer = {"outs": [{"path": name, "hash": "md5", "md5": dvc_hash}]}
        lines.append(f"echo {quote(json.dumps(pointer))} > {quote(f'data/{name}.dvc')}")
    return [*lines, join(["dvc", "pull", *(f"data/{name}.dvc" for name in hashes)])]


def _yaml(params: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.default_flow_style, yaml.width = None, 120
    yaml.dump(params, text)
    return text.getvalue().removesuffix("\n")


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

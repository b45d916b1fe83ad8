"""The shell commands that make a version's weights again. They hold its settings and data hashes themselves."""

import copy
import io
import json
import re
from shlex import join, quote
from typing import Any

from ruamel.yaml import YAML

from nudgeflow.system.redaction import MASK


def reproduction(lineage: dict[str, Any], weights_sha256: str) -> str:
    """It stops at the export, so nothing is registered or promoted."""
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

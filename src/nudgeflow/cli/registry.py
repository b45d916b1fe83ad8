"""`nudgeflow lineage`, `promote`, `approve` and `rollback`: the commands that read or change the model registry."""

import argparse
import getpass
import json
from collections.abc import Iterator
from typing import Any

from nudgeflow.cli.tables import print_table
from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.tracking.lineage import dataset_uses, read_lineage
from nudgeflow.tracking.notify import notify
from nudgeflow.tracking.promotion import approve, decline, promote, roll_back
from nudgeflow.tracking.registry import Registry, Version
from nudgeflow.workspace.repository import Workspace

MAX_CHARACTERS = 500  # MLflow limits a version's description, which quotes the name and the reason


def show_lineage(arguments: argparse.Namespace) -> None:
    name, _, reference = arguments.model.removeprefix("models:/").replace("/", "@").partition("@")
    if arguments.dataset is not None and reference:
        raise InputError(f"--dataset looks through all versions. Leave out @{reference}, or leave out --dataset.")
    registry = _open_registry(name)
    if arguments.dataset is not None:
        uses = [use for use in dataset_uses(registry) if name in ("", use["name"])]
        _print_uses(arguments.dataset, uses, arguments.json)
    elif arguments.json:
        print(json.dumps(read_lineage(registry, reference or "champion")))
    else:
        _print_lineage(read_lineage(registry, reference or "champion"))


def _print_lineage(lineage: dict[str, Any]) -> None:
    model = lineage["model"]
    print(f"{model['name']}, version {model['version']}{' (rolled back)' if model['rolled_back'] else ''}")
    print(model["reason"], end="\n\n")
    print("".join(f"{label:<14}{fact}\n" for label, fact in _facts(lineage) if fact))
    if lineage.get("imported"):
        return
    print_table(
        ["dataset", "role", "from", "DVC hash", "revision"],
        [[each[key] or "" for key in ("name", "role", "uri", "dvc_hash", "revision")] for each in lineage["datasets"]],
    )
    print_table(
        ["stage", "key", "MLflow run"],
        [[s["name"], s["key"], s["mlflow_run_id"] + (" (cached)" if s["cached"] else "")] for s in lineage["stages"]],
    )
    print("To reproduce it, run this in a fresh clone. It ends by checking the weights' hash.\n")
    print(lineage["reproduce"], end="")


def _facts(lineage: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    yield "weights", lineage["model"]["weights_sha256"]
    yield "base model", "{name} at {fingerprint}".format(**lineage["base_model"])
    yield "started from", lineage["started_from"] and f"version {lineage['started_from']['version']}"
    yield from (("other model", "{name} at {fingerprint}".format(**model)) for model in lineage["other_models"])
    yield "git commit", (lineage["git_commit"] or "none") + (", with uncommitted changes" * lineage["git_dirty"])
    yield from (("image", image) for image in dict.fromkeys(stage["image"] for stage in lineage["stages"]))
    yield "nudgeflow", lineage["nudgeflow_version"]
    yield "MLflow run", lineage["mlflow_run_id"]
    yield "Prefect run", lineage["prefect_flow_run_url"] or lineage["prefect_flow_run_id"]


def _print_uses(dataset: str, uses: list[dict[str, Any]], as_json: bool) -> None:
    found = [use for use in uses if use["dataset"] == dataset]
    if as_json:
        print(json.dumps(found))
    elif found:
        print_table(["model", "version", "status", "DVC hash or revision"], map(_use_row, found))
    else:
        others = ", ".join(sorted({use["dataset"] for use in uses}))
        print(f"No registered model was trained on {dataset!r}." + (f" Some were on: {others}." if others else ""))


def _use_row(use: dict[str, Any]) -> list[str]:
    fate = "rolled back" if use["rolled_back"] else "promoted" if use["decision"] == "promoted" else "not promoted"
    through = f", through version {use['through']}" if use["through"] else ""
    return [use["name"], str(use["version"]), ", ".join(use["aliases"]) or fate, use["dataset_version"] + through]


def rollback(arguments: argparse.Namespace) -> None:
    registry = _open_registry(arguments.model)
    withdrawn, restored = roll_back(registry)
    print(f"{registry.name}@champion is version {restored} again. Version {withdrawn} is withdrawn.")
    print("Runs go on, but promote nothing until you do, with `nudgeflow approve` or `nudgeflow promote`.")


def _open_registry(name: str) -> Registry:
    workspace = Workspace.enter()
    name = name or parse_settings(read_params(workspace.params)).tracking.model_name
    return Registry(workspace, name)


def review(arguments: argparse.Namespace) -> None:
    registry, settings, person = _open_for_decision(arguments)
    if objection := _one_line("--decline", arguments.decline):
        version = decline(registry, arguments.version, person, objection)
    else:
        version = approve(registry, arguments.version, person)
    _announce(settings, version, person)


def promote_by_hand(arguments: argparse.Namespace) -> None:
    reason = _one_line("--reason", arguments.reason) or ""
    registry, settings, person = _open_for_decision(arguments)
    _announce(settings, promote(registry, arguments.version, person, reason), person)


def _open_for_decision(arguments: argparse.Namespace) -> tuple[Registry, Settings, str]:
    workspace = Workspace.enter()
    settings = parse_settings(read_params(workspace.params, arguments.overrides))
    person = _one_line("--by", arguments.by) or workspace.git("config", "user.email") or _login()
    return Registry(workspace, settings.tracking.model_name), settings, person


def _announce(settings: Settings, version: Version, person: str) -> None:
    is_promoted = version.facts["decision"] == "promoted"
    text = f"{version.name}, version {version.number}. {version.facts['reason']}"
    print(text, f"It is now models:/{version.name}@champion." if is_promoted else "The champion stays.", sep="\n")
    model = {"name": version.name, "version": version.number, "weights_sha256": version.facts["weights_sha256"]}
    notify(settings.notify, "promoted" if is_promoted else "kept", text, {"model": model, "reviewed_by": person})


def _one_line(option: str, text: str | None) -> str | None:
    if text is None:
        return None
    line = " ".join(text.split())
    if not 0 < len(line) <= MAX_CHARACTERS:
        raise InputError(f"{option} has {len(line)} characters. Give it 1 to {MAX_CHARACTERS}.")
    return line


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        raise InputError("There is no name to record with this decision. Give one with --by NAME.") from None

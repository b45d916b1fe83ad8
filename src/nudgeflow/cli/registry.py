"""`nudgeflow lineage` and `nudgeflow rollback`."""

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nudgeflow.system.errors import InputError

if TYPE_CHECKING:
    from nudgeflow.tracking.registry import Registry

LINEAGE_EXAMPLES = """examples:
  nudgeflow lineage                   # the champion, and the commands that reproduce it
  nudgeflow lineage nudgeflow@3       # version 3
  nudgeflow lineage --dataset mine    # the models that were trained on a dataset"""
ROLLBACK_EXAMPLES = """examples:
  nudgeflow rollback
  nudgeflow rollback other-model"""


def add_commands(commands: Any) -> None:
    lineage = commands.add_parser(
        "lineage", help="show where a registered model came from, and how to reproduce it", epilog=LINEAGE_EXAMPLES
    )
    lineage.add_argument(
        "model", metavar="MODEL@ALIAS", nargs="?", default="", help="or MODEL@VERSION; by default, the champion"
    )
    lineage.add_argument("--dataset", metavar="NAME", help="list the models that were trained on this dataset")
    lineage.add_argument("--json", action="store_true", help="print one JSON value")
    lineage.set_defaults(handler=_lineage)
    rollback = commands.add_parser(
        "rollback", help="give the champion alias back to the version that had it before", epilog=ROLLBACK_EXAMPLES
    )
    rollback.add_argument("model", metavar="MODEL", nargs="?", default="", help="by default, tracking.model_name")
    rollback.set_defaults(handler=_rollback)


def _lineage(arguments: argparse.Namespace) -> None:
    name, _, reference = arguments.model.removeprefix("models:/").replace("/", "@").partition("@")
    if arguments.dataset is not None and reference:
        raise InputError(f"--dataset looks through all versions. Leave out @{reference}, or leave out --dataset.")
    registry = _open_registry(name)
    from nudgeflow.tracking.lineage import dataset_uses, read_lineage

    if arguments.dataset is not None:
        uses = [use for use in dataset_uses(registry) if name in ("", use["name"])]
        _print_uses(arguments.dataset, uses, arguments.json)
    elif arguments.json:
        print(json.dumps(read_lineage(registry, reference or "champion")))
    else:
        _print_lineage(read_lineage(registry, reference or "champion"))


def _print_lineage(lineage: dict[str, Any]) -> None:
    from nudgeflow.cli.tables import print_table

    model = lineage["model"]
    print(f"{model['name']}, version {model['version']}{' (rolled back)' if model['rolled_back'] else ''}")
    print(model["reason"], end="\n\n")
    print("".join(f"{label:<14}{fact}\n" for label, fact in _facts(lineage) if fact))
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
    from nudgeflow.cli.tables import print_table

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


def _rollback(arguments: argparse.Namespace) -> None:
    registry = _open_registry(arguments.model)
    withdrawn, restored = registry.roll_back()
    print(f"{registry.name}@champion is version {restored} again. Version {withdrawn} will not be promoted anew.")


def _open_registry(name: str) -> "Registry":
    from nudgeflow.config.loading import parse_settings, read_params
    from nudgeflow.workspace.repository import Workspace

    workspace = Workspace.enter()
    name = name or parse_settings(read_params(workspace.params)).tracking.model_name
    from nudgeflow.tracking.registry import Registry

    return Registry(workspace, name)

"""`nudgeflow lineage` and `nudgeflow rollback`."""

import argparse
import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nudgeflow.tracking.registry import Registry


def add_commands(commands: Any) -> None:
    lineage = commands.add_parser("lineage", help="show where a registered model came from")
    lineage.add_argument("model", metavar="MODEL@ALIAS", nargs="?", default="", help="or MODEL@VERSION; the champion")
    lineage.add_argument("--json", action="store_true", help="print one JSON value")
    lineage.set_defaults(handler=_lineage)
    rollback = commands.add_parser("rollback", help="give the champion alias back to the version that had it before")
    rollback.add_argument("model", metavar="MODEL", nargs="?", default="", help="by default, tracking.model_name")
    rollback.set_defaults(handler=_rollback)


def _lineage(arguments: argparse.Namespace) -> None:
    name, _, reference = arguments.model.removeprefix("models:/").replace("/", "@").partition("@")
    registry = _open_registry(name)
    from nudgeflow.tracking.lineage import read_lineage

    lineage = read_lineage(registry, reference or "champion")
    if arguments.json:
        print(json.dumps(lineage))
    else:
        _print_lineage(lineage)


def _print_lineage(lineage: dict[str, Any]) -> None:
    from nudgeflow.cli.tables import print_table

    model, base = lineage["model"], lineage["base_model"]
    print(f"{model['name']}, version {model['version']}{' (rolled back)' if model['rolled_back'] else ''}")
    print(model["reason"], end="\n\n")
    print(f"weights     {model['weights_sha256']}")
    print(f"base model  {base['name']} at {base['fingerprint']}")
    print(f"git commit  {lineage['git_commit']}{', with uncommitted changes' if lineage['git_dirty'] else ''}\n")
    datasets = [[each["name"], each["uri"], each["dvc_hash"] or each["revision"]] for each in lineage["datasets"]]
    print_table(["dataset", "from", "DVC hash or revision"], datasets)
    stages = [[stage["name"], stage["key"], stage["mlflow_run_id"]] for stage in lineage["stages"]]
    print_table(["stage", "key", "MLflow run"], stages)
    print("With --json, `settings` holds every setting that it was made with.")


def _rollback(arguments: argparse.Namespace) -> None:
    registry = _open_registry(arguments.model)
    withdrawn, restored = registry.roll_back()
    print(f"{registry.name}@champion is version {restored} again. Version {withdrawn} will not be promoted anew.")


def _open_registry(name: str) -> "Registry":
    from nudgeflow.config.loading import parse_settings, read_params
    from nudgeflow.workspace import Workspace

    workspace = Workspace.enter()
    name = name or parse_settings(read_params(workspace.params)).tracking.model_name
    from nudgeflow.tracking.registry import Registry

    return Registry(workspace, name)

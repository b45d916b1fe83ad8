"""`nudgeflow import` and `export`: models into the registry, and out of it."""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.errors import InputError
from nudgeflow.models.portability import make_portable
from nudgeflow.models.source import ADAPTER_CONFIG, ADAPTER_FOLDER, adapter_base, fingerprint
from nudgeflow.pipeline.store import MANIFEST
from nudgeflow.system.commands import exit_on_sigterm
from nudgeflow.system.files import read_json, write_json
from nudgeflow.tracking.importing import import_champion
from nudgeflow.tracking.lineage import read_lineage
from nudgeflow.tracking.pages import model_card
from nudgeflow.tracking.registry import ALIAS, Registry
from nudgeflow.workspace.repository import Workspace


def import_model(arguments: argparse.Namespace) -> None:
    from nudgeflow.pipeline.models import as_place, imported_task, model_settings, refuse_version
    from nudgeflow.training.export import export_checked, weights_sha256

    exit_on_sigterm()
    refuse_version(arguments.model)
    place, workspace = as_place(arguments.model), Workspace.enter()
    settings = parse_settings(read_params(workspace.params, arguments.overrides))
    model, registry = model_settings(place, settings.model), Registry(workspace, settings.tracking.model_name)
    origin, before = {"name": model.name, "fingerprint": fingerprint(model.name, model.revision)}, registry.champion()
    with tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
        folder = Path(scratch, "model")
        export_checked(model, folder, settings.export.dtype)
        (task := imported_task(model, settings)).write(folder)
        version = import_champion(registry, settings, folder, origin, weights_sha256(folder))
    print(f"{arguments.model} is version {version.number}, and models:/{registry.name}@{ALIAS}.")
    print(f"Its answers may be {task.max_new_tokens:,} tokens long, wherever it is scored or served.")
    if model.prompt_template or model.system_prompt:
        print("It is scored and served with the prompt template and system prompt that the settings give now.")
    if before and before.number != version.number:
        print(f"No gate compared it with version {before.number}, which `nudgeflow rollback` would restore.")


def export(arguments: argparse.Namespace) -> None:
    exit_on_sigterm()
    target = arguments.directory.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{arguments.directory} is there already. Name a new or empty folder.")
    workspace = Workspace.enter()
    registry = Registry(
        workspace, parse_settings(read_params(workspace.params, arguments.overrides)).tracking.model_name
    )
    number = str(registry.own_version(arguments.version or ALIAS).number)
    lineage = read_lineage(registry, number)
    with registry.weights(int(number)) as folder:
        make_portable(folder)  # an earlier release wrote these files for transformers 5 alone
        files = _adapter_files(folder, lineage) if arguments.adapter else sorted(filter(Path.is_file, folder.iterdir()))
        template = read_json(folder / "tokenizer_config.json").get("prompt_template")
        card = model_card(lineage, _scores(registry, lineage), template, arguments.adapter)
        _write(target, [file for file in files if file.name != MANIFEST], card)
    print(f"Wrote {'the adapter of ' * arguments.adapter}version {number} of {registry.name} to {arguments.directory}.")


def _adapter_files(folder: Path, lineage: dict[str, Any]) -> list[Path]:
    """With the tokenizer, whose chat template holds the prompt, and the tokens that end an answer."""
    adapter, base, version = folder / ADAPTER_FOLDER, lineage["base_model"], lineage["model"]["version"]
    if not adapter.is_dir():
        raise InputError(f"Version {version} has no adapter. Leave out --adapter, or set model.lora and train again.")
    config = read_json(adapter / ADAPTER_CONFIG)
    trained_on = config["base_model_name_or_path"]
    if ".nudgeflow" in Path(trained_on).parts[:1] or adapter_base(trained_on, config["revision"]):
        raise InputError(
            f"The adapter of version {version} continues weights that differ from the base model's, so it is of no "
            "use alone. Leave out --adapter."
        )
    if Path(trained_on).is_dir():
        config["base_model_name_or_path"] = str(Path(trained_on).resolve())
    elif trained_on == base["name"] and len(base["fingerprint"]) == 40:
        config["revision"] = base["fingerprint"]
    write_json(adapter / ADAPTER_CONFIG, config)
    beside = [file for file in folder.iterdir() if file.is_file() and not file.name.startswith(("model", "config."))]
    return [*adapter.iterdir(), *beside]


def _scores(registry: Registry, lineage: dict[str, Any]) -> dict[str, Any]:
    run_id = next((stage["mlflow_run_id"] for stage in lineage["stages"] if stage["name"] == "evaluate"), None)
    return dict(registry.read(run_id, "summary.json")) if run_id else {}


def _write(target: Path, files: list[Path], card: str) -> None:
    """All of it or nothing, and readable by all, as a server often runs as another user."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}-") as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for file in files:
            shutil.move(file, draft / file.name)
        (draft / "README.md").write_text(card, encoding="utf-8")
        for path in [draft, *draft.iterdir()]:
            path.chmod(0o755 if path.is_dir() else 0o644)
        if not target.exists():
            draft.rename(target)
            return
        for path in draft.iterdir():  # the folder may be a mount, or someone's working directory
            shutil.move(path, target / path.name)

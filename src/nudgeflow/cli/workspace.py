"""`nudgeflow init`, `nudgeflow data add` and `nudgeflow data import`."""

import argparse
import shlex
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nudgeflow.config.actions import CODEC_FILE, ActionRange
from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.pipeline.scaffold import create_workspace, sync_dvc_file
from nudgeflow.system.files import read_json
from nudgeflow.workspace.datasets import add_dataset, append_dataset, has_dataset
from nudgeflow.workspace.first_dataset import train_on_if_first
from nudgeflow.workspace.repository import Workspace

if TYPE_CHECKING:
    from nudgeflow.data.rows import Dataset


def init(arguments: argparse.Namespace) -> None:
    missing = create_workspace(arguments.directory, arguments.recipe)
    print(f"Made a workspace with the recipe {arguments.recipe}. Its settings are in params.yaml. Next:")
    print(f"  cd {shlex.quote(str(arguments.directory))}")
    for name in missing:
        print(f"  nudgeflow data add {name} FILE")
    print("  nudgeflow run")


def add(arguments: argparse.Namespace) -> None:
    name = arguments.name
    files = [path.parent.resolve() / path.name if path.is_file() else path.resolve() for path in arguments.files]
    workspace = Workspace.enter()
    settings = parse_settings(read_params(workspace.params))
    if arguments.append:
        dvc_hash, changes = append_dataset(workspace, name, files, partial(_review, settings, name))
    else:
        dvc_hash, changes = _replace(workspace, settings, name, files)
    if changes:
        print(changes)
    to_commit = f"data/{name}.dvc data/.gitignore"
    trained_on = ", ".join(settings.data.train_names)
    if train_on_if_first(workspace, name, settings):
        sync_dvc_file(workspace)
        to_commit += " params.yaml dvc.yaml"
        print(f"Runs now train on {name}: data.train in params.yaml names it, in place of {trained_on}.")
    elif name not in settings.data.names:
        print(f"Runs still train on {trained_on}. To use {name}, name it in data.train or data.benchmarks.")
    print(f"data/{name} is now DVC version {dvc_hash}. Next:")
    print(f"  git add {to_commit} && git commit")
    print("  nudgeflow run")


def _replace(workspace: Workspace, settings: Settings, name: str, files: list[Path]) -> tuple[str, str]:
    """Returns the DVC hash, and what was withdrawn."""
    if not has_dataset(workspace, name):
        return add_dataset(workspace, name, files), ""
    before = _prompt_ids(settings, name, workspace.dataset(name))
    dvc_hash = add_dataset(workspace, name, files)
    remedy = "To keep a dataset's rows and add to them, use --append."
    if not before:
        return dvc_hash, f"This replaces all that data/{name} held. {remedy}"
    withdrawn = before - _prompt_ids(settings, name, workspace.dataset(name))
    return dvc_hash, f"This withdraws {len(withdrawn):,} of the {len(before):,} rows that data/{name} held. {remedy}"


def _prompt_ids(settings: Settings, name: str, folder: Path) -> set[str]:
    try:
        return {row.problem.id for row in _dataset(settings, name, folder).rows() if row.problem}
    except InputError:  # adding anew is the remedy for a dataset that is missing or unreadable
        return set()


def _review(settings: Settings, name: str, draft: Path, appended: Path) -> str:
    from nudgeflow.data.appending import review_append, review_demonstrations

    if settings.gym:
        return review_demonstrations(draft, appended)
    return review_append(_dataset(settings, name, draft), appended, name, settings.data).describe()


def _dataset(settings: Settings, name: str, folder: Path) -> "Dataset":
    from nudgeflow.data.rows import Dataset

    return Dataset([folder], settings.data.source(name), settings.model.prompt, settings.is_maths.get(name))


def import_episodes(arguments: argparse.Namespace) -> None:
    from nudgeflow.data.demonstrations.files import write_demonstrations
    from nudgeflow.data.demonstrations.importers import Choices, read_episodes

    folders, actions = [path.resolve() for path in arguments.folders], None
    if arguments.codec:
        try:
            codec = read_json(arguments.codec)["codec"]
            actions = ActionRange(**{name: codec[name] for name in ActionRange.model_fields})
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise InputError(f"--codec {arguments.codec} is not a model's {CODEC_FILE} ({error!r}).") from error
    with tempfile.TemporaryDirectory(dir=Workspace.enter().state("tmp")) as scratch:
        file = Path(scratch, "demonstrations.parquet")
        steps = write_demonstrations(
            file, read_episodes(folders, Choices(arguments.image, arguments.instruction)), actions
        )
        print(f"Read {steps:,} steps.")
        add(argparse.Namespace(name=arguments.name, files=[file], append=False))

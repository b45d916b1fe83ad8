"""`nudgeflow init`, `nudgeflow data add` and `nudgeflow data import`."""

import argparse
import shlex
import tempfile
from pathlib import Path

from nudgeflow.config.action_codec import CODEC_FILE, ActionRange
from nudgeflow.pipeline.scaffold import create_workspace
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import read_json
from nudgeflow.workspace.datasets import add_dataset
from nudgeflow.workspace.repository import Workspace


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
    dvc_hash = add_dataset(Workspace.enter(), name, files)
    print(f"data/{name} is now DVC version {dvc_hash}. Next:")
    print(f"  git add data/{name}.dvc data/.gitignore && git commit")
    print(f"  nudgeflow run --set data.train={name}    # or name it in params.yaml, to train on or as a benchmark")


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
        add(argparse.Namespace(name=arguments.name, files=[file]))

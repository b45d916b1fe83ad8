"""`nudgeflow init` and `nudgeflow data add`."""

import argparse
import shlex

from nudgeflow.pipeline.scaffold import create_workspace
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

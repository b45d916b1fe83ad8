"""`nudgeflow init` and `nudgeflow data add`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

INIT_EXAMPLES = """examples:
  nudgeflow init team
  nudgeflow init trial --recipe smoke"""
ADD_EXAMPLES = """examples:
  nudgeflow data add mine january.csv february.xlsx
  nudgeflow run --set data.train=mine"""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "init", help="make a workspace with a recipe's settings and sample data", epilog=INIT_EXAMPLES
    )
    parser.add_argument("directory", metavar="DIR", type=Path)
    parser.add_argument("--recipe", metavar="NAME", default="demo", help="demo (the default), smoke, or another")
    parser.set_defaults(handler=_init)


def add_data_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "add", help="version files in DVC as a dataset, replacing what it held", epilog=ADD_EXAMPLES
    )
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+", help="files, or folders of them")
    parser.set_defaults(handler=_add)


def _init(arguments: argparse.Namespace) -> None:
    from nudgeflow.pipeline.scaffold import create_workspace

    missing = create_workspace(arguments.directory, arguments.recipe)
    print(f"Made a workspace with the recipe {arguments.recipe}. Its settings are in params.yaml. Next:")
    print(f"  cd {shlex.quote(str(arguments.directory))}")
    for name in missing:
        print(f"  nudgeflow data add {name} FILE")
    print("  nudgeflow run")


def _add(arguments: argparse.Namespace) -> None:
    from nudgeflow.workspace.datasets import add_dataset
    from nudgeflow.workspace.repository import Workspace

    name = arguments.name
    files = [path.parent.resolve() / path.name if path.is_file() else path.resolve() for path in arguments.files]
    dvc_hash = add_dataset(Workspace.enter(), name, files)
    print(f"data/{name} is now DVC version {dvc_hash}. Next:")
    print(f"  git add data/{name}.dvc data/.gitignore && git commit")
    print(f"  nudgeflow run --set data.train={name}    # or name it in params.yaml, to train on or as a benchmark")

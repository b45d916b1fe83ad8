"""The commands for setting up: a new workspace, and what its user, their editor and their shell can choose from."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from nudgeflow.cli import build_app
from nudgeflow.cli.options import Json
from nudgeflow.cli.tables import print_table
from nudgeflow.config.loading import RECIPES
from nudgeflow.config.methods import describe_presets
from nudgeflow.config.reference import params_schema
from nudgeflow.pipeline.scaffold import create_workspace

RECIPE_NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml"))


def init(directory: Path, /, *, recipe: Annotated[str, Parameter(choices=RECIPE_NAMES)] = "demo") -> None:
    """Make a workspace with a recipe's settings and sample data.

    For example:
      nudgeflow init team
      nudgeflow init trial --recipe smoke

    Args:
        directory: Where to make it.
        recipe: The settings to start from.
    """
    missing = create_workspace(directory, recipe)
    print(f"Made a workspace with the recipe {recipe}. Its settings are in params.yaml. Next:")
    print(f"  cd {shlex.quote(str(directory))}")
    for name in missing:
        print(f"  nudgeflow data add {name} FILE")
    print("  nudgeflow run")


def methods(*, as_json: Json = False) -> None:
    """List the RL presets and their four parts.

    For example:
      nudgeflow methods
      nudgeflow run --set 'rl.phases=[{method: nfpo, steps: 60}]'
    """
    presets = describe_presets()
    if as_json:
        print(json.dumps(presets))
    else:
        print_table(list(presets[0]), [list(preset.values()) for preset in presets])


def schema() -> None:
    """Print the JSON Schema of params.yaml.

    For example:
      nudgeflow schema > params.schema.json

    Then begin params.yaml with this line:
      # yaml-language-server: $schema=params.schema.json
    """
    print(json.dumps(params_schema(), indent=2))


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a shell's completion script.

    For example:
      eval "$(nudgeflow completion bash)"
      nudgeflow completion zsh > ~/.zfunc/_nudgeflow
    """
    print(build_app().generate_completion(shell=shell))

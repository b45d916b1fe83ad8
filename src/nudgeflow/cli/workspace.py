"""The commands for setting up: a new workspace, and what its user, their editor and their shell can choose from."""

import json
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from nudgeflow.cli import build_app
from nudgeflow.cli.adding import Addition, as_named
from nudgeflow.cli.options import DETECT, Json, ReadingOptions, check_endpoints, is_url
from nudgeflow.cli.tables import print_table
from nudgeflow.config.distil import DistilSettings
from nudgeflow.config.loading import RECIPES, recipe_file
from nudgeflow.config.methods import describe_presets
from nudgeflow.config.reference import params_schema
from nudgeflow.config.rewards import EndpointSettings
from nudgeflow.data.copying import copy_sources
from nudgeflow.errors import InputError
from nudgeflow.pipeline.scaffold import create_workspace, new_workspace
from nudgeflow.workspace.datasets import check_named_files, naming_files_in
from nudgeflow.workspace.params import Params
from nudgeflow.workspace.repository import Workspace

DATASET = "examples"
FIRST_PARAMS = f"""# Chosen from the rows and from the machine that made this workspace. Change any value as you like.
seed: 0
model: {{}}

data:
  train: {DATASET}
"""
RECIPE_NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml"))


def init(
    directory: Path,
    /,
    *,
    data: Annotated[Sequence[Path], Parameter(consume_multiple=True, metavar="FILE")] = (),
    model: Annotated[str | None, Parameter(metavar="NAME")] = None,
    teacher: Annotated[str | None, Parameter(metavar="MODEL|URL")] = None,
    endpoint_model: Annotated[str | None, Parameter(metavar="NAME")] = None,
    api_key_variable: Annotated[str | None, Parameter(metavar="VARIABLE")] = None,
    recipe: Annotated[str | None, Parameter(choices=RECIPE_NAMES)] = None,
    reading: ReadingOptions = DETECT,
) -> None:
    """Make a workspace for your data, or from a recipe.

    For example:
      nudgeflow init my-model --data tickets.csv
      nudgeflow init my-model --data tickets.csv --column answer=team --model Qwen/Qwen3-1.7B
      nudgeflow init my-model --data prompts.csv --teacher http://localhost:8000/v1
      nudgeflow init trial --recipe smoke

    Args:
        directory: Where to make it.
        data: Files or folders of rows, the oldest first. The settings are chosen to suit them.
        model: With --data, the base model. By default, one that suits this machine.
        teacher: A hub name, folder or OpenAI-compatible API that answers the rows which have no target.
        endpoint_model: The API's name for the teacher, if it has several models.
        api_key_variable: The environment variable with the API's key.
        recipe: Without --data, the settings to start from. By default, demo.
    """
    if data and recipe:
        raise InputError("--data chooses the settings, and so does --recipe. Give one of them.")
    if not data and (model or teacher or reading != DETECT):
        raise InputError("--model, --teacher and the reading options need --data FILE.")
    new_workspace(directory)
    distil = _teacher_settings(teacher, endpoint_model, api_key_variable)
    if data:
        missing = _init_for(directory, as_named(data), model, distil, reading)
    else:
        missing = _init_from(directory, recipe or "demo")
    print(f"  cd {shlex.quote(str(directory))}")
    for name in missing:
        print(f"  nudgeflow data add {name} FILE")
    print("  nudgeflow run")


def _init_from(directory: Path, recipe: str) -> list[str]:
    missing = create_workspace(directory, recipe_file(recipe).read_text(encoding="utf-8"), f"the recipe {recipe}")
    print(f"Made a workspace with the recipe {recipe}. Its settings are in params.yaml. Next:")
    return missing


def _teacher_settings(teacher: str | None, name: str | None, variable: str | None) -> dict[str, str]:
    if not teacher or not is_url(teacher):
        if name or variable:
            raise InputError("--endpoint-model and --api-key-variable need --teacher URL.")
        return {"model": _from_anywhere(teacher)} if teacher else {}
    check_endpoints([teacher], [variable] if variable else [])
    if not name:
        from nudgeflow.rewards.endpoint import ChatEndpoint

        with closing(ChatEndpoint(EndpointSettings(api_key_variable=variable), teacher, "", "the command")) as endpoint:
            if len(names := endpoint.models()) != 1:
                raise InputError(f"Name the teacher with --endpoint-model. {teacher} has: {', '.join(names[:20])}.")
        [name] = names
    return {"url": teacher, "model": name} | ({"api_key_variable": variable} if variable else {})


def _from_anywhere(model: str) -> str:
    """A run looks for a model's folder from the workspace."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def _init_for(
    directory: Path, files: list[Path], model: str | None, distil: dict[str, str], reading: ReadingOptions
) -> list[str]:
    """Nothing is made until the files have been read and the settings chosen."""
    params = Params(FIRST_PARAMS.encode())
    addition = Addition(params.settings(), DATASET, reading.source())
    check_named_files(Workspace(directory.resolve()), files)
    with tempfile.TemporaryDirectory() as draft, naming_files_in(Path(draft)):
        copy_sources(files, Path(draft))
        addition.read_whole(Path(draft))
    addition.refuse_many_faults()
    from nudgeflow.pipeline.tuning import choose_settings  # imports torch

    if distil:
        budget = {"budget_tokens": DistilSettings.model_fields["budget_tokens"].default}
        params.set("distil", distil | budget, "the teacher, and the most that one run may spend on it")
    choose_settings(params, addition.survey, model and _from_anywhere(model))
    params.set_source(DATASET, addition.source)
    missing = create_workspace(directory, params.text(), "its data", {DATASET: files})
    settings = params.settings()
    print(addition.describe(settings.model))
    if addition.survey.rows * settings.data.holdout_share < settings.gate.min_problems:
        print(f"With so few rows no model can be promoted: the gate needs {settings.gate.min_problems} held out.")
    print(f"Made a workspace that trains {settings.model.name}. params.yaml has each setting with its reason.")
    print(f"To add rows later: nudgeflow data add {DATASET} FILE --append. Next:")
    return missing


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

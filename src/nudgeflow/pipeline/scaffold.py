"""Makes a new workspace."""

import logging
import shutil
from pathlib import Path

from nudgeflow.config.loading import parse_settings, read_params, recipe_file
from nudgeflow.config.pipeline import SAMPLE_DATASET
from nudgeflow.pipeline.dvcfile import sync_dvc_file
from nudgeflow.system.errors import InputError
from nudgeflow.workspace.datasets import generate_sample, local_names, open_dvc, track_dataset
from nudgeflow.workspace.repository import Workspace

OURS = ("params.yaml", "dvc.yaml", ".dvcignore", ".dvc", "data/.gitignore", f"data/{SAMPLE_DATASET}.dvc")
FALLBACK_IDENTITY = {"user.name": "nudgeflow", "user.email": "nudgeflow@localhost"}


def create_workspace(directory: Path, recipe: str) -> list[str]:
    """Returns the datasets that the recipe needs and the user has yet to add."""
    source = recipe_file(recipe)
    settings = parse_settings(read_params(source))
    workspace = Workspace(directory.resolve())
    if workspace.params.exists():
        raise InputError(f"{directory} already has a params.yaml. Choose another folder, or run nudgeflow there.")
    try:
        workspace.root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {directory}: {error.strerror}. Choose another.") from error
    _init_repositories(workspace)
    shutil.copyfile(source, workspace.params)
    sync_dvc_file(workspace)
    (workspace.root / "data" / ".gitignore").touch()  # so that a clone has the folder, which dvc.yaml depends on
    new_ignores = _ignore_bytecode(workspace)
    if settings.sample_data:
        generate_sample(workspace, settings.sample_data)
        track_dataset(workspace, SAMPLE_DATASET)
    _commit(workspace, f"Start a nudgeflow workspace from the recipe {recipe}", [*OURS, *new_ignores])
    return [name for name in local_names(settings) if not workspace.dataset(name).is_dir()]


def _init_repositories(workspace: Workspace) -> None:
    from dvc.repo import Repo

    if not (workspace.root / ".git").exists():
        workspace.git("init")
    if not (workspace.root / ".dvc").exists():
        logging.getLogger("dvc").setLevel(logging.ERROR)
        Repo.init(str(workspace.root)).close()
        with open_dvc(workspace) as repo, repo.config.edit() as config:
            config["core"].update(analytics=False, check_update=False)


def _ignore_bytecode(workspace: Workspace) -> list[str]:
    """Importing a user's grader leaves some, which would make the tree dirty. Returns the files that it made."""
    if (path := workspace.root / ".gitignore").exists():
        return []
    path.write_text("__pycache__/\n")
    return [path.name]


def _commit(workspace: Workspace, message: str, ours: list[str]) -> None:
    paths = [path for path in ours if (workspace.root / path).exists()]
    unset = [f"{key}={value}" for key, value in FALLBACK_IDENTITY.items() if not workspace.git("config", key)]
    identity = [word for setting in unset for word in ("-c", setting)]
    workspace.git("add", "--", *paths)
    workspace.git(*identity, "commit", "-m", message, "--", *paths)

"""What a stage's container sees of this machine's files, under the paths that they have here."""

import getpass
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from docker.types import Mount

from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.system.errors import InputError
from nudgeflow.workspace.datasets import local_names

FILE_VARIABLES = (
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "HF_TOKEN_PATH",
    "MLFLOW_TRACKING_CLIENT_CERT_PATH",
    "MLFLOW_TRACKING_SERVER_CERT_PATH",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
)


def stage_access(pipeline: Pipeline) -> tuple[dict[str, str], list[Mount]]:
    """The variables that name places, and the mounts.

    They are the same for all stages, as a late stage's key hashes the models and plugins of earlier ones.
    """
    plugins = dict(_plugin_places(pipeline))
    caches = _hub_caches()
    # The image has no account for the calling user, so libraries must find a name and a home here.
    user = {"USER": _user_name(), "HOME": str(pipeline.workspace.state("container-home"))}
    paths = {name: os.environ[name] for name in FILE_VARIABLES if os.environ.get(name)}
    paths |= {name: str(folder) for name, folder in caches.items()}
    paths |= {"PYTHONPATH": os.pathsep.join(dict.fromkeys(map(str, plugins.values())))} if plugins else {}
    writable = [*_writable(pipeline), *caches.values()]
    return user | paths, _mounts(writable, [*_readable(pipeline), *plugins])


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def _hub_caches() -> dict[str, Path]:
    from huggingface_hub import constants

    caches = {"HF_HOME": Path(constants.HF_HOME).absolute(), "HF_HUB_CACHE": Path(constants.HF_HUB_CACHE).absolute()}
    for folder in caches.values():
        folder.mkdir(parents=True, exist_ok=True)
    return caches


def _writable(pipeline: Pipeline) -> Iterator[Path]:
    from dvc.config import Config

    workspace, settings = pipeline.workspace, pipeline.settings
    yield from (workspace.root, workspace.state(), workspace.root / "data")  # the last two may be links
    for path in settings.executor.mounts:
        if not Path(path).expanduser().exists():
            raise InputError(f"executor.mounts names {path}, which does not exist. Make it, or correct the path.")
        yield Path(path).expanduser()
    dvc_cache = Config(str(workspace.root / ".dvc"))["cache"].get("dir")
    for folder in filter(None, [dvc_cache, settings.compute.engine.weights_folder]):
        Path(folder).mkdir(parents=True, exist_ok=True)
        yield Path(folder)
    if workspace.tracking_uri.startswith("sqlite:///"):
        yield Path(workspace.tracking_uri.removeprefix("sqlite:///")).parent


def _readable(pipeline: Pipeline) -> Iterator[Path]:
    workspace, data = pipeline.workspace, pipeline.settings.data
    # The workspace may be a worktree, or a folder inside its repository.
    yield from map(Path, (workspace.git("rev-parse", "--show-toplevel", "--git-common-dir") or "").splitlines())
    yield from (Path(os.environ[name]) for name in FILE_VARIABLES if os.environ.get(name))
    yield from (Path(repo) for name in data.names if (repo := data.source(name).repo))
    models = {Path(name) for stage in pipeline.stages for name, _ in stage.models}
    for folder in [*models, *map(workspace.dataset, local_names(pipeline.settings))]:
        yield folder
        yield from (path for path in folder.rglob("*") if path.is_symlink())


def _plugin_places(pipeline: Pipeline) -> Iterator[tuple[Path, Path]]:
    """For the plugins' modules outside the workspace's root: what to mount, and the folder each is imported from."""
    for plugin in sorted({plugin for stage in pipeline.stages for plugin in stage.plugins}):
        for module in pipeline.keys.plugin(plugin).modules:
            if not module.is_in_workspace:  # an installed one's neighbours would hide the image's
                yield (module.top if module.is_installed else module.top.parent), module.top.parent


def _mounts(writable: Iterable[Path], readable: Iterable[Path]) -> list[Mount]:
    """Each path that exists, as it is spelt and as its links resolve, unless another mount provides it."""
    chosen: dict[Path, Mount] = {}
    for paths, read_only in ((writable, False), (readable, True)):
        existing = [path for path in paths if os.path.exists(path)]  # noqa: PTH110, as a URL may be too long for Path
        places = {Path(place) for path in existing for place in (os.path.normpath(path.absolute()), path.resolve())}
        for place in sorted(places):
            if not any(place.is_relative_to(other) for other in chosen):
                chosen[place] = Mount(str(place), str(place.resolve()), type="bind", read_only=read_only)
    return [chosen[place] for place in sorted(chosen)]

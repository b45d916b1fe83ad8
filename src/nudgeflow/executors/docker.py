"""Runs each stage in a container of its own on this machine, through the Docker API. Podman serves it too."""

import getpass
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

import psutil
from docker.client import from_env
from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest, Mount
from docker.utils import parse_repository_tag
from docker.utils.socket import frames_iter

from nudgeflow.config.executor import CPU_KINDS, GPU_KINDS, SHARED_MEMORY, ExecutorSettings, runs_model
from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors.base import GPUS_VARIABLE, Attempt, stage_variables
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import secret_environment
from nudgeflow.redaction import redact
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

ENTRY = "nudgeflow.executors.entry"
ALL_GPUS = -1
ENGINE_SECONDS = 300  # a busy engine is slow to make or remove a large container
ENGINE_ERRORS = (DockerException, OSError)  # those of `requests` are OSErrors


def stage_access(pipeline: Pipeline) -> tuple[dict[str, str], list[Mount]]:
    """The variables that hold paths, and the mounts.

    They are the same for all stages, as a late stage's key hashes the models and plugins of earlier ones.
    """
    plugins = dict(_plugin_mounts(pipeline))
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


def _plugin_mounts(pipeline: Pipeline) -> Iterator[tuple[Path, Path]]:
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
        spellings = {Path(place) for path in existing for place in (os.path.normpath(path.absolute()), path.resolve())}
        for place in sorted(spellings):
            if not any(place.is_relative_to(other) for other in chosen):
                chosen[place] = Mount(str(place), str(place.resolve()), type="bind", read_only=read_only)
    return [chosen[place] for place in sorted(chosen)]


def check_docker(settings: ExecutorSettings) -> str:
    """Describe the engine and the images that the stages need, or raise with the remedy."""
    with closing(_connect()) as client:
        names = sorted({_image_name(settings, stage) for stage in (*CPU_KINDS, *GPU_KINDS, *settings.stages)})
        images = [f"{name} ({_find_image(client, name).short_id})" for name in names]
        version = client.version()
        engine = version.get("Components", [{"Name": "Engine"}])[0]["Name"]
        return f"{engine} {version['Version']}, with {', '.join(images)}"


class DockerExecutor:
    def warm_up(self) -> None:
        """Remove the containers of flows that were killed. They stop by themselves, but cannot tidy up."""
        with closing(_connect()) as client:
            for container in client.api.containers(all=True, filters={"label": "nudgeflow.flow"}):
                stopped = container["State"] in ("created", "exited", "stopped")
                if stopped and not psutil.pid_exists(int(container["Labels"]["nudgeflow.flow"])):
                    with suppress(APIError):  # another run was quicker
                        client.api.remove_container(container["Id"], v=True)

    def start(self, attempt: Attempt) -> "RunningContainer":
        from prefect import get_run_logger  # `warm_up` runs before Prefect may be imported

        logger, settings = get_run_logger(), attempt.pipeline.settings

        def say(line: str) -> None:
            line = redact(line)
            print(line, file=sys.stderr, flush=True)
            logger.info("%s", line)

        with ExitStack() as cleanup:
            client = cleanup.enter_context(closing(from_env(timeout=ENGINE_SECONDS)))
            # A missing GPU image is reported by the first stage, not after the data has been prepared.
            for name in {_image_name(settings.executor, stage.name) for stage in attempt.pipeline.stages}:
                _find_image(client, name)
            options = container_options(client, attempt)
            try:
                container = client.containers.create(**options)
                cleanup.callback(_remove, container)
                streams = container.attach_socket(params={"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
                cleanup.callback(streams.close)
                container.start()
            except APIError as error:
                raise FatalError(_start_failure(attempt, error)) from error
            # Not as the container's environment, which the engine stores and shows to whoever inspects it.
            variables = stage_variables(settings) | secret_environment(attempt.pipeline.params) | options["environment"]
            getattr(streams, "_sock", streams).sendall(json.dumps(variables).encode() + b"\n")
            return RunningContainer(container, streams, say, cleanup.pop_all())


class RunningContainer:
    """Holds the container's standard input open. If this process dies, the stage sees it close, and stops."""

    def __init__(self, container: Any, streams: Any, say: Callable[[str], None], cleanup: ExitStack) -> None:
        self._container = container
        self._say = say
        self._cleanup = cleanup
        self._relay = threading.Thread(target=copy_context().run, args=(self._relay_output, streams), daemon=True)
        self._relay.start()

    def wait(self, seconds: float) -> int | None:
        self._relay.join(seconds)  # the output ends when the container does
        if self._relay.is_alive():
            return None
        try:
            status = int(self._container.wait(timeout=ENGINE_SECONDS)["StatusCode"])
            self._container.reload()
        except ENGINE_ERRORS:  # someone removed it, or the engine went away
            return -signal.SIGKILL
        if status and self._container.attrs["State"].get("OOMKilled"):
            self._say("The container ran out of memory. Raise its `memory` under `executor`.")
        return 128 - status if 128 < status < 128 + signal.NSIG else status

    def terminate(self) -> None:
        with suppress(*ENGINE_ERRORS):  # it has ended already
            self._container.kill("SIGTERM")

    def close(self) -> None:
        self._cleanup.close()

    def _relay_output(self, streams: Any) -> None:
        chunks = (chunk for _, chunk in frames_iter(streams, tty=False))
        with suppress(OSError, ValueError):  # the connection broke, or was closed here
            for line in _lines(chunks):
                self._say(line.decode(errors="replace"))


def container_options(client: Any, attempt: Attempt) -> dict[str, Any]:
    settings, stage, root = attempt.pipeline.settings.executor, attempt.stage, attempt.pipeline.workspace.root
    name = _image_name(settings, stage.name)
    image = _find_image(client, name)
    environment, mounts = stage_access(attempt.pipeline)
    gpus = _gpus(settings, stage.name)
    features = " ".join(client.info().get("SecurityOptions") or [])
    return {
        "image": image.id,  # the name could move to another image meanwhile
        "command": ["python", "-P", "-m", ENTRY, code_digest(stage.module), *attempt.arguments],
        "name": f"nudgeflow-{stage.slug}-{os.urandom(4).hex()}",
        "labels": {"nudgeflow.workspace": str(root), "nudgeflow.stage": stage.name, "nudgeflow.flow": str(os.getpid())},
        "environment": environment | {"NUDGEFLOW_IMAGE": _with_digest(name, image), GPUS_VARIABLE: str(abs(gpus))},
        "mounts": mounts,
        "working_dir": str(root),
        "network_mode": "host",  # MLflow, a judge or vLLM may be on this machine's loopback
        "stdin_open": True,
        "mem_limit": attempt.resources.memory,
        "memswap_limit": attempt.resources.memory,  # memory and swap together, so no swap
        "shm_size": attempt.resources.shared_memory or SHARED_MEMORY,
        "device_requests": gpu_requests(gpus),
        # SELinux would keep the container out of the workspace, unless that were relabelled for good.
        "security_opt": [*(["label=disable"] if "name=selinux" in features else []), *settings.security_options],
        **calling_user(features),
    }


def calling_user(features: str) -> dict[str, Any]:
    if "name=rootless" in features:
        return {"user": "0:0"}  # such an engine's root is the user who runs it
    user = {"user": f"{os.getuid()}:{os.getgid()}", "group_add": [str(group) for group in os.getgroups()]}
    return user | ({"userns_mode": "host"} if "name=userns" in features else {})


def _gpus(settings: ExecutorSettings, stage: str) -> int:
    if (gpus := settings.resources(stage).gpus) is not None:
        return gpus
    present = Path("/dev/nvidiactl").exists() and _visible_gpus() != []
    return ALL_GPUS if present and runs_model(stage) else 0


def _visible_gpus() -> list[str] | None:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return [gpu for gpu in visible.replace(" ", "").split(",") if gpu not in ("", "-1")]


def gpu_requests(count: int) -> list[DeviceRequest]:
    if count == 0:
        return []
    if (visible := _visible_gpus()) is None:
        return [DeviceRequest(count=count, capabilities=[["gpu"]])]
    if count > len(visible):
        raise InputError(f"`executor` asks for {count} GPUs, and CUDA_VISIBLE_DEVICES has {len(visible)}. Change one.")
    return [DeviceRequest(device_ids=visible if count == ALL_GPUS else visible[:count], capabilities=[["gpu"]])]


def _image_name(settings: ExecutorSettings, stage: str) -> str:
    return settings.resources(stage).image or ("nudgeflow:gpu" if _gpus(settings, stage) else "nudgeflow:cpu")


def _find_image(client: Any, name: str) -> Any:
    """Never pulls: anyone could publish an image under a name that was meant to be local."""
    try:
        return client.images.get(name)
    except NotFound as error:
        variant = " --build-arg VARIANT=gpu" if name.endswith("gpu") else ""
        raise InputError(
            f"The container engine has no image {name}. In nudgeflow's source, build it with `docker build --file "
            f"docker/Dockerfile{variant} --tag {name} .`. Or pull it, or correct `image` under `executor`."
        ) from error


def _with_digest(name: str, image: Any) -> str:
    """The digest that a registry knows the image by; for one that was never pushed or pulled, its id."""
    if "@" in name:
        return name
    repository = parse_repository_tag(name)[0]
    known = [entry.split("@") for entry in image.attrs.get("RepoDigests") or []]
    return f"{name}@{next((digest for where, digest in known if where.endswith(repository)), image.id)}"


def _connect() -> Any:
    try:
        return from_env(timeout=ENGINE_SECONDS)  # asks the engine for its version
    except ENGINE_ERRORS as error:
        where = redact(os.environ.get("DOCKER_HOST") or "its default address")
        remedy = "Start Docker or `podman system service`, or correct DOCKER_HOST"
        if "Permission denied" in str(error):
            remedy = "Its socket refuses this user: join the group `docker`, or use a rootless engine"
        raise FatalError(f"No container engine answers at {where}. {remedy}; or set executor.kind=process.") from error


def _start_failure(attempt: Attempt, error: APIError) -> str:
    remedy = "Check its image and resources under `executor`."
    if "gpu" in str(error.explanation).lower():
        remedy = "Install the NVIDIA Container Toolkit, or set executor.gpu.gpus=0."
    return f"The engine could not start {attempt.stage.name}: {error.explanation}. {remedy}"


def _remove(container: Any) -> None:
    with suppress(*ENGINE_ERRORS):
        container.kill()  # or Podman's removal would wait ten seconds for it
    with suppress(*ENGINE_ERRORS):  # it is gone, or a later run will remove it
        container.remove(force=True, v=True)


def _lines(chunks: Iterable[bytes]) -> Iterable[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
    if rest:
        yield rest

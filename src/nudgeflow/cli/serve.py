"""The commands that run servers until they are stopped: one for a registered model, and those of the UIs."""

import json
import os
import signal
import subprocess
import sys
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from nudgeflow.cli.options import NUMBER, Overrides, load_settings
from nudgeflow.cli.servers import LOOPBACK, free_port, is_up
from nudgeflow.config.actions import CODEC_FILE
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.errors import FatalError, InputError
from nudgeflow.redaction import without_credentials
from nudgeflow.system.files import read_json, write_json
from nudgeflow.system.processes import die_with_parent
from nudgeflow.workspace.repository import Workspace

Launch = tuple[list[str], dict[str, str]]  # a command and its environment
# vLLM's reader of tool calls, by a tag that the chat template writes. compute.engine.arguments can name another.
TOOL_PARSERS = {"<function=": "qwen3_coder", "<tool_call>": "hermes", "[TOOL_CALLS]": "mistral"}

Port = Annotated[int | None, NUMBER]


def serve(*, port: Port = None, host: str = LOOPBACK, version: str | None = None, overrides: Overrides = ()) -> None:
    """Answer OpenAI's chat routes with the champion.

    It runs vLLM where that is installed, and `transformers serve` otherwise.

    For example:
      nudgeflow serve
      nudgeflow serve --version 7 --port 8007

    Args:
        port: By default 8000, or any free port.
        host: The address to listen on.
        version: This version, in place of the champion.
    """
    from nudgeflow.sampling.vllm.server import vllm_is_installed
    from nudgeflow.tracking.registry import ALIAS, Registry

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workspace = Workspace.enter()
    settings = load_settings(workspace, overrides)
    registry, engine = Registry(workspace, settings.tracking.model_name), settings.compute.engine
    number = registry.own_version(version or ALIAS).number
    port = free_port(port, 8000, host)
    uses_vllm = engine.kind == "vllm" or (engine.kind == "auto" and vllm_is_installed(engine))
    if host not in (LOOPBACK, "localhost"):
        print(f"Warning: whoever can reach {host} can use the model. Put it behind a gateway.", file=sys.stderr)
    with suppress(KeyboardInterrupt), registry.weights(number) as weights:
        if (weights / CODEC_FILE).exists():
            raise InputError(
                f"Version {number} is an action policy, which does not chat. "
                f"Load it with mlflow.pyfunc.load_model('models:/{registry.name}/{number}')."
            )
        # transformers serves a model under the name of its folder.
        folder = weights.parent / "served" / registry.name
        folder.parent.mkdir()
        weights.rename(folder)
        _default_to_scored_length(folder)
        command, environment = (_vllm if uses_vllm else _transformers)(settings, folder)
        command += [f"--host={host}", f"--port={port}"] + ["--trust-remote-code"] * settings.model.trust_remote_code
        print(f"Starting {'vLLM' if uses_vllm else 'transformers serve'}.", file=sys.stderr, flush=True)
        address = f"http://{host}:{port}"
        ready = f"Version {number} answers at {address}/v1 as the model {registry.name!r}. Ctrl-C stops it."
        log = workspace.state("logs") / f"serve-{port}.log"
        _run_model_server((command, environment), folder.parent, log, address, ready)


def _default_to_scored_length(folder: Path) -> None:
    """Both servers take the limit of a request that gives none from this file."""
    task, path = TaskRecord.read(folder), folder / "generation_config.json"
    assert task
    write_json(path, read_json(path) | {"max_new_tokens": task.max_new_tokens})


def _vllm(settings: Settings, folder: Path) -> Launch:
    from nudgeflow.models.hardware import pick_hardware
    from nudgeflow.sampling.vllm.server import ENTRY_POINT, interpreter, server_environment

    engine, device = settings.compute.engine, pick_hardware(settings.compute).device
    python = interpreter(engine)
    environment = server_environment(python, device)
    del environment["VLLM_SERVER_DEV_MODE"]  # its routes would let any client replace the weights
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    options = [
        f"--model={folder}",
        f"--served-model-name={folder.name}",
        f"--dtype={read_json(folder / 'config.json')['dtype']}",  # the precision that it was scored in
        f"--override-generation-config={json.dumps({'temperature': 0})}",
        "--chat-template-content-format=string",
        "--max-model-len=auto",
    ]
    template = "".join(file.read_text(encoding="utf-8") for file in folder.glob("chat_template.jinja"))
    if parser := next((name for tag, name in TOOL_PARSERS.items() if tag in template), None):
        options += ["--enable-auto-tool-choice", f"--tool-call-parser={parser}"]
    if device.type != "cuda":
        options += [f"--gpu-memory-utilization={engine.memory_share}", "--no-enable-chunked-prefill"]
    visible = {name: value for name, value in os.environ.items() if name == "CUDA_VISIBLE_DEVICES"}
    return [python, "-P", "-m", ENTRY_POINT, *options, *engine.arguments], environment | visible


def _transformers(settings: Settings, folder: Path) -> Launch:
    from nudgeflow.models.hardware import pick_hardware

    device = f"--device={pick_hardware(settings.compute).device}"
    command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", folder.name, device]
    return command, dict(os.environ) | {"HF_HUB_OFFLINE": "1"}  # its other routes load any model that they are told to


def _run_model_server(launch: Launch, folder: Path, log: Path, address: str, ready: str) -> None:
    """The guard ends the server and removes the folder, even if this process is killed."""
    from nudgeflow.sampling.vllm import guard

    command, environment = launch
    with log.open("wb") as output:
        server = subprocess.Popen(
            [sys.executable, "-P", guard.__file__, str(os.getpid()), str(folder), *command],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while server.poll() is None and not is_up(f"{address}/health"):
            time.sleep(0.5)
        if server.poll() is None:
            print(ready, flush=True)
        server.wait()
    finally:
        guard.stop_group(server.pid)
    ending = "\n  ".join(log.read_text(errors="replace").splitlines()[-10:])
    raise FatalError(f"The server stopped. Its log, {log}, ends:\n  {ending}")


def ui(*, mlflow_port: Port = None, prefect_port: Port = None, no_browser: bool = False) -> None:
    """Serve the MLflow and Prefect UIs on loopback, until Ctrl-C.

    Where the environment names a server, it prints that address instead of starting one.

    For example:
      nudgeflow ui
      nudgeflow ui --no-browser --mlflow-port 5001

    Args:
        mlflow_port: By default 5000, or any free port.
        prefect_port: By default 4200, or any free port.
        no_browser: Only print the addresses.
    """
    workspace = Workspace.enter()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    addresses = {"MLflow": workspace.tracking_uri, "Prefect": os.environ.get("PREFECT_API_URL", "")}
    servers, page = {}, _runs_page(workspace)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        for name, port in (("MLflow", free_port(mlflow_port, 5000)), ("Prefect", free_port(prefect_port, 4200))):
            if not addresses[name].startswith("http"):
                addresses[name] = f"http://{LOOPBACK}:{port}"
                servers[name] = stack.enter_context(_ui_server(workspace, name, port))
        for name, address in addresses.items():
            while name in servers and not is_up(address):
                _check_alive(workspace, servers)
            addresses[name] = without_credentials(address).removesuffix("/api")
            print(f"{name}: {addresses[name]}", flush=True)
        runs = addresses["MLflow"].rstrip("/") + page
        print(f"The runs: {runs}", flush=True)
        if sys.stdout.isatty() and not no_browser:
            webbrowser.open(addresses["Prefect"])
            webbrowser.open(runs)
        if servers:
            print("Ctrl-C stops them.", flush=True)
        while servers:
            _check_alive(workspace, servers)


def _runs_page(workspace: Workspace) -> str:
    """MLflow's own first page is about traces, of which we have none."""
    from mlflow.exceptions import MlflowException

    from nudgeflow.tracking.tracker import Tracker, server_is_away

    with suppress(InputError, MlflowException):  # the UI may work where the settings or our login do not
        name = load_settings(workspace).tracking.model_name
        if not server_is_away(workspace):
            return f"/#/experiments/{Tracker(workspace, name).experiment_id}/runs?workflowType=machine_learning"
    return "/#/experiments"


@contextmanager
def _ui_server(workspace: Workspace, name: str, port: int) -> Iterator[subprocess.Popen[bytes]]:
    if name == "MLflow":
        command = ["mlflow", "server", "--backend-store-uri", workspace.tracking_uri, "--workers", "1"]
        command += ["--artifacts-destination", str(workspace.state("mlflow", "artifacts"))]
        environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    else:
        command = ["prefect", "server", "start"]
        api = f"http://{LOOPBACK}:{port}/api"
        environment = {"PREFECT_HOME": str(workspace.state("prefect")), "PREFECT_API_URL": api}
    with (workspace.state("logs") / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *command, "--host", LOOPBACK, "--port", str(port)],
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=partial(die_with_parent, signal.SIGTERM),
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _check_alive(workspace: Workspace, servers: dict[str, subprocess.Popen[bytes]]) -> None:
    time.sleep(0.5)
    for name, process in servers.items():
        if process.poll() is not None:
            raise FatalError(f"The {name} server stopped. See {workspace.state('logs') / name}.log.")

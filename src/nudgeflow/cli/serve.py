"""`nudgeflow serve`: runs vLLM's server, or transformers', on a registered version."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from nudgeflow.cli.ports import LOOPBACK, answers, free_port
from nudgeflow.config.actions import CODEC_FILE
from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.errors import FatalError, InputError
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.sampling.vllm import guard
from nudgeflow.sampling.vllm.server import ENTRY_POINT, interpreter, server_environment, vllm_is_installed
from nudgeflow.system.files import read_json, write_json
from nudgeflow.tracking.registry import ALIAS, Registry
from nudgeflow.workspace.repository import Workspace

Launch = tuple[list[str], dict[str, str]]  # a command and its environment
# vLLM's reader of tool calls, by a tag that the chat template writes. compute.engine.arguments can name another.
TOOL_PARSERS = {"<function=": "qwen3_coder", "<tool_call>": "hermes", "[TOOL_CALLS]": "mistral"}


def serve(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workspace = Workspace.enter()
    settings = parse_settings(read_params(workspace.params, arguments.overrides))
    registry, engine = Registry(workspace, settings.tracking.model_name), settings.compute.engine
    number = registry.own_version(arguments.version or ALIAS).number
    host, port = arguments.host, free_port(arguments.port, 8000, arguments.host)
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
        _run((command, environment), folder.parent, workspace.state("logs") / f"serve-{port}.log", address, ready)


def _default_to_scored_length(folder: Path) -> None:
    """Both servers take the limit of a request that gives none from this file."""
    task, path = TaskRecord.read(folder), folder / "generation_config.json"
    assert task
    write_json(path, read_json(path) | {"max_new_tokens": task.max_new_tokens})


def _vllm(settings: Settings, folder: Path) -> Launch:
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
    device = f"--device={pick_hardware(settings.compute).device}"
    command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", folder.name, device]
    return command, dict(os.environ) | {"HF_HUB_OFFLINE": "1"}  # its other routes load any model that they are told to


def _run(launch: Launch, folder: Path, log: Path, address: str, ready: str) -> None:
    """The guard ends the server and removes the folder, even if this process is killed."""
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
        while server.poll() is None and not answers(f"{address}/health"):
            time.sleep(0.5)
        if server.poll() is None:
            print(ready, flush=True)
        server.wait()
    finally:
        guard.stop_group(server.pid)
    ending = "\n  ".join(log.read_text(errors="replace").splitlines()[-10:])
    raise FatalError(f"The server stopped. Its log, {log}, ends:\n  {ending}")

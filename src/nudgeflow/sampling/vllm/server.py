"""A vLLM server that this process owns: on loopback, on this rank's GPU, and gone when this process is."""

import importlib.util
import logging
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from packaging.specifiers import SpecifierSet
from transformers import PreTrainedTokenizerFast

from nudgeflow.config.model import EngineSettings, ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.hardware import Hardware
from nudgeflow.models.loading import is_multimodal, load_config, load_model, load_tokenizer, under_adapters
from nudgeflow.models.source import BUILTIN
from nudgeflow.sampling.vllm import buckets, guard
from nudgeflow.sampling.vllm.client import VllmClient, VllmError

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
ENTRY_POINT = "vllm.entrypoints.launchers.api_server.entry"
# With torchrun's variables, vLLM would try to join the trainer's ranks. Allocator options break its sleep mode.
NOT_INHERITED = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|PYTORCH_(CUDA_)?ALLOC_CONF"
)
USAGE_ERROR = 2  # the exit status of argparse
TAIL_LINES = 20
ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM can be given
TESTED_VERSIONS = SpecifierSet(">=0.32,<0.36")  # its control routes have changed between releases before


def vllm_is_installed(settings: EngineSettings) -> bool:
    spec = importlib.util.find_spec("vllm")
    return bool(settings.python or (spec and spec.origin))  # any folder of that name has a spec, but no origin


class VllmServer:
    def __init__(
        self,
        model: ModelSettings,
        settings: EngineSettings,
        hardware: Hardware,
        adapter_rank: int | None = None,
        replica: int = 0,
    ) -> None:
        """Launches it on this rank's GPU and those after it; a later `replica`, on the next. Then wait for it."""
        self.adapter_rank = adapter_rank and next(rank for rank in ADAPTER_RANKS if rank >= adapter_rank)
        python, port = interpreter(settings), _free_port()
        self.api_key = secrets.token_hex()
        with ExitStack() as resources:
            self.scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="nudgeflow-vllm-")))
            self.client = VllmClient(f"http://{HOST}:{port}", self.api_key, settings.timeout_seconds, self._log_tail)
            resources.callback(self.client.close)
            arguments = [
                *self._model_arguments(model),
                self._tokenizer_argument(model),
                *_engine_arguments(settings, hardware),
            ]
            gpus = range(replica * settings.tensor_parallel, (replica + 1) * settings.tensor_parallel)
            environment = server_environment(python, hardware.device, gpus) | {"VLLM_API_KEY": self.api_key}
            self.bucket = _nameless_file()
            resources.callback(os.close, self.bucket)
            arguments += self._add_our_modules(environment, hardware)
            if self.adapter_rank:
                arguments += ["--enable-lora", f"--max-lora-rank={self.adapter_rank}"]
                environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
            arguments += [*settings.arguments, f"--host={HOST}", f"--port={port}"]
            log.info("Starting vLLM on %s. Its log is %s.", model.name, self.scratch / "log")
            self.guard = self._launch([python, "-P", "-m", ENTRY_POINT, *arguments], environment)
            resources.callback(self._stop)
            self.resources = resources.pop_all()

    def close(self) -> None:
        self.resources.close()

    def _model_arguments(self, model: ModelSettings) -> list[str]:
        base = under_adapters(model)
        # Without an image processor, vLLM starts on a model with a vision tower only if it may leave that out.
        text_only = ["--language-model-only"] if base.name not in BUILTIN and is_multimodal(load_config(base)) else []
        if model.name in BUILTIN or base != model:
            load_model(model, torch.float32).save_pretrained(self.scratch / "model")
            return [f"--model={self.scratch / 'model'}", *text_only]
        revision = [f"--revision={model.revision}", f"--code-revision={model.revision}"] if model.revision else []
        return [f"--model={model.name}", *revision, *text_only, *["--trust-remote-code"] * model.trust_remote_code]

    def _tokenizer_argument(self, model: ModelSettings) -> str:
        """vLLM needs a tokenizer only for grammars, and llguidance reads only a fast one."""
        if not isinstance(tokenizer := load_tokenizer(model), PreTrainedTokenizerFast):
            return "--skip-tokenizer-init"
        plain = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, eos_token=tokenizer.eos_token)
        plain.save_pretrained(self.scratch / "tokenizer")
        return f"--tokenizer={self.scratch / 'tokenizer'}"

    def _add_our_modules(self, environment: dict[str, str], hardware: Hardware) -> list[str]:
        """Puts our extensions of vLLM on the server's path, and returns the arguments that select them."""
        for name in ("buckets", "receiver", "cpu_worker"):
            shutil.copy(Path(__file__).with_name(f"{name}.py"), self.scratch / f"vllm_{name}.py")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.scratch), environment.get("PYTHONPATH")]))
        environment[buckets.PATH_VARIABLE] = f"/proc/{os.getpid()}/fd/{self.bucket}"
        transfer = ["--worker-extension-cls=vllm_receiver.Extension", "--weight-transfer-config.backend=nudgeflow"]
        return transfer + ["--worker-cls=vllm_cpu_worker.Worker"] * (hardware.device.type != "cuda")

    def _launch(self, command: list[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
        with (self.scratch / "log").open("wb") as output:
            return subprocess.Popen(
                [sys.executable, "-P", guard.__file__, str(os.getpid()), str(self.scratch), *command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + (timeout := self.client.timeout)
        while not self.client.is_ready():
            if self.guard.poll() is not None:
                raise self._start_failure()
            if time.monotonic() > deadline:
                raise VllmError(
                    f"vLLM did not start within {timeout:g} seconds (compute.engine.timeout_seconds).{self._log_tail()}"
                )
            time.sleep(0.25)
        if (version := self.client.http.get("/version").json()["version"]) not in TESTED_VERSIONS:
            log.warning("This is vLLM %s, and nudgeflow is written for %s.", version, TESTED_VERSIONS)

    def _start_failure(self) -> Exception:
        tail = self._log_tail()
        if "No module named 'vllm" in tail:
            return InputError(f"vLLM 0.32 or later is needed. Install it, or correct compute.engine.python.{tail}")
        if self.guard.returncode == USAGE_ERROR:
            return InputError(f"vLLM refuses its arguments. Correct compute.engine.arguments.{tail}")
        return VllmError(f"vLLM exited while starting. If it lacks memory, see compute.engine.memory_share.{tail}")

    def _log_tail(self) -> str:
        """The first cause is often in another of vLLM's processes, a traceback or two before the end."""
        try:
            lines = (self.scratch / "log").read_text(errors="replace").splitlines()
        except FileNotFoundError:  # a request that outlived `close`
            return ""
        causes = [line for line in lines[:-TAIL_LINES] if re.search(r"\w+Error: ", line)][:3]
        return "\n  ".join([" Its log ends:", *causes, *lines[-TAIL_LINES:]])

    def _stop(self) -> None:
        guard.stop_group(self.guard.pid)
        self.guard.wait(guard.GRACE_SECONDS)


def start_servers(
    model: ModelSettings, settings: EngineSettings, hardware: Hardware, adapter_rank: int | None, replicas: int
) -> list[VllmServer]:
    """Starts them all at once: servers that take adapters if that works, and otherwise plain ones."""

    def start(rank: int | None) -> list[VllmServer]:
        with ExitStack() as on_failure:
            launched = (VllmServer(model, settings, hardware, rank, replica) for replica in range(replicas))
            servers = [on_failure.enter_context(closing(server)) for server in launched]
            for server in servers:
                server.wait_until_ready()
            on_failure.pop_all()
        return servers

    if adapter_rank and adapter_rank <= max(ADAPTER_RANKS) and settings.transfer == "auto":
        try:
            return start(adapter_rank)
        except (InputError, VllmError) as error:
            log.warning("vLLM does not start with adapters, so it will be sent merged weights. %s", error)
    return start(None)


def server_environment(python: str, device: torch.device, gpus: range = range(1)) -> dict[str, str]:
    """`gpus` counts from the device."""
    environment = {name: value for name, value in os.environ.items() if not NOT_INHERITED.fullmatch(name)}
    # vLLM compiles kernels with tools that are installed beside its interpreter.
    environment["PATH"] = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])
    environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST}
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device.type == "cuda":
        named = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = named.split(",") if named else list(map(str, range(device.index + gpus.stop)))
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible[device.index + gpus.start : device.index + gpus.stop])
    else:
        environment.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # it shares its cores with the trainer
    return environment


def _engine_arguments(settings: EngineSettings, hardware: Hardware) -> list[str]:
    return [
        f"--dtype={str(hardware.dtype).removeprefix('torch.')}",
        f"--gpu-memory-utilization={settings.memory_share}",
        f"--tensor-parallel-size={settings.tensor_parallel}",
        "--max-model-len=auto",  # the model's own, or as much of it as fits in that share
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        "--structured-outputs-config.backend=guidance",
        "--disable-uvicorn-access-log",
        # On a CPU, a seeded request with chunked prefill kills the engine.
        "--enable-sleep-mode" if hardware.device.type == "cuda" else "--no-enable-chunked-prefill",
    ]


def interpreter(settings: EngineSettings) -> str:
    if not vllm_is_installed(settings):
        raise InputError(
            "compute.engine.kind is vllm, but vLLM is not installed. Install nudgeflow's `vllm` extra, "
            "name an interpreter that has it in compute.engine.python, or set the kind to auto."
        )
    python = shutil.which(Path(settings.python or sys.executable).expanduser())
    if not python:
        raise InputError(f"compute.engine.python is {settings.python}, which is no program. Correct the path.")
    return str(Path(python).absolute())


def _nameless_file() -> int:
    """On Linux it is in memory, takes no room in /dev/shm, and cannot be left behind. Elsewhere weights go by disk."""
    return os.memfd_create("weights") if sys.platform == "linux" else os.open(os.devnull, os.O_RDONLY)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])

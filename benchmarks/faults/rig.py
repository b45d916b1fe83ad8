"""What the benchmark breaks: a workspace, its runs and its servers, all handled from outside. Linux only."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil

from nudgeflow.pipeline.store import slug
from nudgeflow.system.processes import die_with_parent

DEADLINE_SECONDS = 900
HOST = "127.0.0.1"
Found = TypeVar("Found")


class Defect(Exception):
    """nudgeflow did not do what it promises."""


def clean_environment() -> dict[str, str]:
    """With none of the caller's servers or credentials."""
    outside = ("MLFLOW_", "PREFECT_", "AWS_", "NUDGEFLOW_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(outside)}
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
    return inherited | quiet | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "no_proxy": HOST}


def start_python(*arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    def prepare() -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
        die_with_parent(signal.SIGTERM)

    command = [sys.executable, "-P", "-m", *arguments]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=prepare, **options)


def family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process := psutil.Process(pid), *process.children(recursive=True)]
    return []


def signal_all(processes: Sequence[psutil.Process], how: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(how)


def is_gone(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Server:
    """A real MLflow or Prefect server, which comes back on the same port with the same database."""

    def __init__(self, name: str, folder: Path) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        self.name, self._folder = name, folder
        self.url = f"http://{HOST}:{self._port}" + ("/api" if name == "prefect" else "")
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process:
            return
        if self.name == "mlflow":
            arguments = ["server", "--backend-store-uri", f"sqlite:///{self._folder}/mlflow.db", "--workers", "1"]
            settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        else:
            arguments = ["server", "start", "--no-ui"]
            settings = {"PREFECT_HOME": str(self._folder / "prefect"), "PREFECT_API_URL": self.url}
        with (self._folder / f"{self.name}.log").open("a") as log:
            options = {"cwd": self._folder, "env": clean_environment() | settings, "stdout": log, "stderr": log}
            self._process = start_python(self.name, *arguments, "--host", HOST, "--port", str(self._port), **options)

    def wait(self) -> None:
        """Until it answers."""
        self.start()
        while self._process and self._process.poll() is None:
            with suppress(OSError, httpx.HTTPError), socket.create_connection((HOST, self._port)):
                httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()
                return
            time.sleep(0.2)
        raise RuntimeError(f"The {self.name} server did not start:\n{(self._folder / f'{self.name}.log').read_text()}")

    @property
    def processes(self) -> list[psutil.Process]:
        return family(self._process.pid) if self._process else []

    def kill(self) -> None:
        if self._process:
            signal_all(self.processes, signal.SIGKILL)
            self._process.wait()
            self._process = None


@dataclass(frozen=True)
class Target:
    """A stage at work: its process holds the key's lock, and has not committed its output."""

    stage: str
    process: psutil.Process
    work: Path

    @property
    def checkpoints(self) -> list[Path]:
        return sorted(self.work.glob("checkpoints/step-*"))


class Rig:
    """One workspace, and the `nudgeflow run` commands under way in it."""

    def __init__(self, root: Path, log: Path, overrides: Sequence[str], servers: dict[str, Server]) -> None:
        self.root, self.log, self.overrides, self.servers = root, log, overrides, servers
        self.flows: list[subprocess.Popen[bytes]] = []
        self.outages: dict[str, str] = {}  # a server that is away, and the stage whose end brings it back
        variables = {"mlflow": "MLFLOW_TRACKING_URI", "prefect": "PREFECT_API_URL"}
        self.environment = clean_environment() | {variables[name]: server.url for name, server in servers.items()}
        self.environment |= {"TMPDIR": str(root.parent), "DVC_SITE_CACHE_DIR": str(root.parent / "dvc")}
        with log.open("w") as file:  # through a pipe, as in a terminal: a limit on files must not silence it
            self._logger = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)

    def start_flow(self) -> None:
        self._await_servers()
        options = {"cwd": self.root, "env": self.environment, "stdout": subprocess.PIPE, "stderr": self._logger.stdin}
        settings = [f"--set={override}" for override in self.overrides]
        self.flows.append(start_python("nudgeflow", "run", "--json", *settings, **options))

    def until(self, what: str, condition: Callable[[], Found | None]) -> Found:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not (found := condition()):
            for name in [name for name, stage in self.outages.items() if self.committed(stage)]:
                del self.outages[name]
                self.servers[name].start()
            if any(flow.poll() for flow in self.flows):
                raise Defect(f"A run gave up while we waited for {what}.")
            if time.monotonic() > deadline:
                raise Defect(f"We waited in vain for {what}.")
            time.sleep(0.02)
        return found

    def summaries(self) -> list[dict[str, Any]]:
        """What each run prints when it has finished."""
        self.until("the last stage", lambda: self.committed("register"))
        self._await_servers()
        try:
            printed = [flow.communicate(timeout=DEADLINE_SECONDS)[0] for flow in self.flows]
        except subprocess.TimeoutExpired as error:
            raise Defect("A run did not end after its last stage.") from error
        if any(flow.returncode for flow in self.flows):
            raise Defect("A run failed after its last stage.")
        return [json.loads(output) for output in printed]

    def at_work(self, stage: str) -> Target | None:
        for work in self._outputs(stage).glob("*.work"):
            with suppress(FileNotFoundError, psutil.NoSuchProcess):
                holder = _lock_holder(self.root / ".nudgeflow" / "locks" / work.stem)
                if holder and not self.committed(stage):
                    return Target(stage, psutil.Process(holder), work)
        return None

    def committed(self, stage: str) -> bool:
        return any(self._outputs(stage).glob("*/manifest.json"))

    def said(self, words: str) -> int:
        return self.log.read_text(errors="replace").count(words)

    def close(self) -> None:
        for flow in self.flows:
            if flow.poll() is None:
                signal_all(family(flow.pid), signal.SIGKILL)
            flow.wait()
        assert self._logger.stdin
        self._logger.stdin.close()

    def _await_servers(self) -> None:
        self.outages.clear()
        for server in self.servers.values():
            server.start()
        for server in self.servers.values():
            server.wait()

    def _outputs(self, stage: str) -> Path:
        return self.root / ".nudgeflow" / "stages" / slug(stage)


def _lock_holder(path: Path) -> int | None:
    status = path.stat()
    file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
    return next((int(lock[4]) for lock in locks if lock[1] == "FLOCK" and lock[5] == file), None)

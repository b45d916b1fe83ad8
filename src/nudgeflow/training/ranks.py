"""Runs a training function on the ranks of all hosts, through torchrun. Run as a module, it is one rank.

Several hosts find each other through a folder on a shared disk. The first host writes its address there, as an
invitation. Each of the others claims a node rank, and starts its ranks on the same task.
"""

import errno
import json
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from nudgeflow.config.executor import GRACE_SECONDS
from nudgeflow.config.model import ComputeSettings
from nudgeflow.errors import FatalError, InputError, disk_was_full
from nudgeflow.system.files import read_json, write_json
from nudgeflow.system.processes import die_with_parent
from nudgeflow.training.job import Job

INVITATION = "invitation.json"
LOOPBACK = "127.0.0.1"

Train = Callable[[Job], dict[str, Any]]
_ERRORS = {error.__name__: error for error in (InputError, FatalError, OSError)}


@dataclass(frozen=True)
class Rendezvous:
    """Where torchrun's agents find each other: at the first host."""

    address: str
    port: int
    hosts: int
    processes: int
    grace_seconds: float = GRACE_SECONDS

    @classmethod
    def here(cls, compute: ComputeSettings, grace_seconds: float) -> "Rendezvous":
        named = compute.address or os.environ.get("NUDGEFLOW_POD_IP") or socket.gethostname()
        address = LOOPBACK if compute.hosts == 1 else named
        try:
            with socket.create_server((address, 0)) as probe:
                return cls(address, probe.getsockname()[1], compute.hosts, compute.processes, grace_seconds)
        except OSError as error:
            raise InputError(f"{address} is not an address of this host ({error}). Set compute.address.") from error

    def invite(self, folder: Path) -> None:
        write_json(folder / INVITATION, asdict(self))

    def is_open(self) -> bool:
        """False if the first host was killed, and left its invitation behind."""
        try:
            socket.create_connection((self.address, self.port), timeout=5).close()
        except OSError as error:
            if isinstance(error, TimeoutError):
                print(f"{self.address} does not answer on port {self.port}. Check the firewall.", file=sys.stderr)
            return False
        return True

    def start(self, node_rank: int, module: str, folder: Path) -> "subprocess.Popen[bytes]":
        """Runs the module on this host's ranks, through torchrun."""
        defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self.processes))}
        defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(math.ceil(self.grace_seconds))
        if sys.platform == "linux" and (interface := self._interface()):
            defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        options = [f"--nnodes={self.hosts}", f"--node-rank={node_rank}", f"--nproc-per-node={self.processes}"]
        options += [f"--master-addr={self.address}", f"--master-port={self.port}"]
        command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", module, str(folder)]
        return subprocess.Popen(command, env=defaults | dict(os.environ), preexec_fn=die_with_parent)

    def _interface(self) -> str | None:
        """The network interface to the first host. gloo would go by this host's name, which often means loopback."""
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((self.address, self.port))  # sends nothing
            own = route.getsockname()[0]
        found = psutil.net_if_addrs().items()
        return next((name for name, addresses in found if any(each.address == own for each in addresses)), None)


def on_ranks(train: Train, job: Job) -> dict[str, Any]:
    """`train(job)`, with its reports, result and errors brought back. `train` must be importable, or a partial."""
    compute = job.compute
    if compute.ranks == 1:
        return train(job)
    if compute.hosts > 1 and not job.rendezvous_folder:
        raise InputError("Training on several hosts needs `Job.rendezvous_folder`: a folder on a disk that they share.")
    shared = job.rendezvous_folder if compute.hosts > 1 else None
    rendezvous = Rendezvous.here(compute, job.grace_seconds)
    with tempfile.TemporaryDirectory(dir=shared, ignore_cleanup_errors=True) as name, _sigterm_as_event() as terminated:
        folder = Path(name)  # only this user can write there, which makes the pickle safe
        events = folder / "events.jsonl"
        events.touch()
        reporting = replace(job, report=partial(_write_event, events, "report"))
        (folder / "task").write_bytes(pickle.dumps((train, reporting)))
        if shared:
            rendezvous.invite(folder)
            print(f"Waiting for {compute.hosts - 1} more hosts to run `nudgeflow join`.", file=sys.stderr, flush=True)
        outcome: dict[str, list[Any]] = {}
        with rendezvous.start(0, __name__, folder) as process, events.open("rb") as lines:
            try:
                while True:
                    running = process.poll() is None
                    for kind, *values in map(json.loads, lines):
                        if kind == "report":
                            job.report(*values)
                        outcome.setdefault(kind, values)
                    if not running:
                        break
                    if terminated.wait(0.2):
                        terminated.clear()
                        process.terminate()  # the ranks checkpoint, then exit
            finally:
                process.terminate()
    if "error" in outcome:
        kind, message = outcome["error"]
        raise _ERRORS[kind](message)
    if "result" not in outcome:
        raise RuntimeError(f"torchrun ended with status {process.returncode} before training was complete.")
    return dict(outcome["result"][0])


def join_hosts(rendezvous_folder: Path, once: bool = False) -> int:
    """Lend this host's processes to each stage that asks for hosts there. With `once`, returns the first's status."""
    with _sigterm_as_event() as terminated:
        while not terminated.wait(0.5):
            for rendezvous, node_rank, folder in claim_node_ranks(rendezvous_folder):
                with rendezvous.start(node_rank, __name__, folder) as process:
                    while process.poll() is None and not terminated.wait(0.2):
                        pass
                    process.terminate()  # every host's ranks checkpoint, then exit
                if once or terminated.is_set():
                    return process.returncode
    return 128 + signal.SIGTERM


def claim_node_ranks(rendezvous_folder: Path) -> Iterator[tuple[Rendezvous, int, Path]]:
    """For each open invitation that has room: the rendezvous, this host's node rank, and the task's folder."""
    for path in rendezvous_folder.glob(f"*/{INVITATION}"):
        with suppress(FileNotFoundError):  # its stage has just ended
            rendezvous = Rendezvous(**read_json(path))
            for node_rank in range(1, rendezvous.hosts):
                with suppress(FileExistsError):
                    if not (path.parent / f"node-{node_rank}").exists() and rendezvous.is_open():
                        (path.parent / f"node-{node_rank}").mkdir()
                        yield rendezvous, node_rank, path.parent
                        break


@contextmanager
def _sigterm_as_event() -> Iterator[threading.Event]:
    """So that the caller chooses when to stop. Only the main thread can handle signals."""
    terminated = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield terminated
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, previous)


def _write_event(events: Path, *event: Any) -> None:
    with events.open("ab", buffering=0) as file:  # one write, so that a line is never read in part
        file.write(json.dumps(event).encode() + b"\n")


def _run_rank(folder: Path) -> None:
    die_with_parent()  # torchrun gives each rank a session of its own, so killing the stage's group would miss it
    train, job = pickle.loads((folder / "task").read_bytes())
    try:
        result = train(job)
    except Exception as error:
        if disk_was_full(error):
            _write_event(folder / "events.jsonl", "error", "OSError", os.strerror(errno.ENOSPC))
        elif isinstance(error, InputError | FatalError):
            _write_event(folder / "events.jsonl", "error", type(error).__name__, str(error))
        else:
            raise
        sys.exit(1)
    if os.environ["RANK"] == "0":
        _write_event(folder / "events.jsonl", "result", result)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))

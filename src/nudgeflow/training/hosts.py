"""Lets further hosts take part in a training stage. They meet in a folder on the disk that all of them share.

The first host leaves an invitation there. Each of the others takes a seat, and starts its ranks on the same task.
"""

import math
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from nudgeflow.config.executor import GRACE_SECONDS
from nudgeflow.config.model import ComputeSettings
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import read_json, write_json
from nudgeflow.system.processes import die_with_parent

INVITATION = "invitation.json"
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Rendezvous:
    """Where torchrun's agents find each other: at the first host."""

    address: str
    port: int
    hosts: int
    processes: int
    grace_seconds: float = GRACE_SECONDS

    @classmethod
    def here(cls, compute: ComputeSettings, grace_seconds: float = GRACE_SECONDS) -> "Rendezvous":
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
        """Not if its host was killed and left the invitation behind."""
        try:
            socket.create_connection((self.address, self.port), timeout=5).close()
        except OSError as error:
            if isinstance(error, TimeoutError):
                print(f"{self.address} does not answer on port {self.port}. Check the firewall.", file=sys.stderr)
            return False
        return True

    def start(self, seat: int, module: str, folder: Path) -> "subprocess.Popen[bytes]":
        """Runs the module on this host's ranks, through torchrun."""
        defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self.processes))}
        defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(math.ceil(self.grace_seconds))
        if sys.platform == "linux" and (interface := self._interface()):
            defaults["GLOO_SOCKET_IFNAME"] = interface
        options = [f"--nnodes={self.hosts}", f"--node-rank={seat}", f"--nproc-per-node={self.processes}"]
        options += [f"--master-addr={self.address}", f"--master-port={self.port}"]
        command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", module, str(folder)]
        return subprocess.Popen(command, env=defaults | dict(os.environ), preexec_fn=die_with_parent)

    def _interface(self) -> str | None:
        """The one that leads to the first host. By itself gloo goes by the host's name, which often means loopback."""
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((self.address, self.port))  # sends nothing
            own = route.getsockname()[0]
        found = psutil.net_if_addrs().items()
        return next((name for name, addresses in found if any(each.address == own for each in addresses)), None)


def take_seats(meeting: Path) -> Iterator[tuple[Rendezvous, int, Path]]:
    """For each open invitation that has room: the rendezvous, this host's place in it, and the task's folder."""
    for path in meeting.glob(f"*/{INVITATION}"):
        with suppress(FileNotFoundError):  # its stage has just ended
            rendezvous = Rendezvous(**read_json(path))
            for seat in range(1, rendezvous.hosts):
                with suppress(FileExistsError):
                    if not (path.parent / f"seat-{seat}").exists() and rendezvous.is_open():
                        (path.parent / f"seat-{seat}").mkdir()
                        yield rendezvous, seat, path.parent
                        break

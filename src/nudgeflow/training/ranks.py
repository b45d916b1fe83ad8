"""Runs a training function on `compute.processes` ranks, through torchrun. Run as a module, it is one rank."""

import errno
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nudgeflow.system.errors import FatalError, InputError, disk_was_full
from nudgeflow.system.processes import die_with_parent
from nudgeflow.training.job import Job
from nudgeflow.training.loop import noting_sigterm

Train = Callable[[Job], dict[str, Any]]
_ERRORS = {error.__name__: error for error in (InputError, FatalError, OSError)}


def on_ranks(train: Train, job: Job) -> dict[str, Any]:
    """`train(job)`, with its reports, result and errors brought back. `train` must be importable, or a partial."""
    if job.compute.processes == 1:
        return train(job)
    with tempfile.TemporaryDirectory() as name, noting_sigterm() as terminated:
        folder = Path(name)  # only this user can write there, which makes the pickle safe
        events = folder / "events.jsonl"
        events.touch()
        (folder / "task").write_bytes(pickle.dumps((train, replace(job, report=partial(_tell, events, "report")))))
        outcome: dict[str, list[Any]] = {}
        with _torchrun(folder, job.compute.processes) as process, events.open("rb") as lines:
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
                        process.terminate()  # the ranks checkpoint, then leave
            finally:
                process.terminate()
    if "error" in outcome:
        kind, message = outcome["error"]
        raise _ERRORS[kind](message)
    if "result" not in outcome:
        raise RuntimeError(f"torchrun ended with status {process.returncode} before training was complete.")
    return dict(outcome["result"][0])


def _torchrun(folder: Path, processes: int) -> subprocess.Popen[bytes]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // processes))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    options = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", __name__, str(folder)]
    return subprocess.Popen(command, env=defaults | dict(os.environ), preexec_fn=die_with_parent)


def _tell(events: Path, *event: Any) -> None:
    with events.open("ab", buffering=0) as file:  # one write, so that a line is never read in part
        file.write(json.dumps(event).encode() + b"\n")


def _be_a_rank(folder: Path) -> None:
    die_with_parent()  # torchrun gives each rank a session of its own, so killing the stage's group would miss it
    train, job = pickle.loads((folder / "task").read_bytes())
    try:
        result = train(job)
    except Exception as error:
        if disk_was_full(error):
            _tell(folder / "events.jsonl", "error", "OSError", os.strerror(errno.ENOSPC))
        elif isinstance(error, InputError | FatalError):
            _tell(folder / "events.jsonl", "error", type(error).__name__, str(error))
        else:
            raise
        sys.exit(1)
    if os.environ["RANK"] == "0":
        _tell(folder / "events.jsonl", "result", result)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))

"""Runs a training function on the ranks of all hosts, through torchrun. Run as a module, it is one rank."""

import errno
import json
import os
import pickle
import signal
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
from nudgeflow.training.hosts import Rendezvous, take_seats
from nudgeflow.training.job import Job
from nudgeflow.training.loop import noting_sigterm

Train = Callable[[Job], dict[str, Any]]
_ERRORS = {error.__name__: error for error in (InputError, FatalError, OSError)}


def on_ranks(train: Train, job: Job) -> dict[str, Any]:
    """`train(job)`, with its reports, result and errors brought back. `train` must be importable, or a partial."""
    compute = job.compute
    if compute.ranks == 1:
        return train(job)
    if compute.hosts > 1 and not job.meeting:
        raise InputError("Training on several hosts needs `Job.meeting`: a folder on a disk that they share.")
    place, rendezvous = job.meeting if compute.hosts > 1 else None, Rendezvous.here(compute, job.grace_seconds)
    with tempfile.TemporaryDirectory(dir=place, ignore_cleanup_errors=True) as name, noting_sigterm() as terminated:
        folder = Path(name)  # only this user can write there, which makes the pickle safe
        events = folder / "events.jsonl"
        events.touch()
        (folder / "task").write_bytes(pickle.dumps((train, replace(job, report=partial(_tell, events, "report")))))
        if place:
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
                        process.terminate()  # the ranks checkpoint, then leave
            finally:
                process.terminate()
    if "error" in outcome:
        kind, message = outcome["error"]
        raise _ERRORS[kind](message)
    if "result" not in outcome:
        raise RuntimeError(f"torchrun ended with status {process.returncode} before training was complete.")
    return dict(outcome["result"][0])


def join_hosts(meeting: Path, once: bool = False) -> int:
    """Lend this host's processes to each stage that asks for hosts there. With `once`, returns the first's status."""
    with noting_sigterm() as terminated:
        while not terminated.wait(0.5):
            for rendezvous, seat, folder in take_seats(meeting):
                with rendezvous.start(seat, __name__, folder) as process:
                    while process.poll() is None and not terminated.wait(0.2):
                        pass
                    process.terminate()  # every host's ranks checkpoint, then leave
                if once or terminated.is_set():
                    return process.returncode
    return 128 + signal.SIGTERM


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

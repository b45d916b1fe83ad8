"""Runs a server, and ends all its processes when it exits or when its owner dies, even of SIGKILL.

It is started as a script that leads a session of its own, so that signals meant for the stage's group miss it:
a stage that is told to stop still needs its engine to finish the step.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

GRACE_SECONDS = 10


def stop_group(group: int) -> None:
    """SIGTERM comes first, because a vLLM that is killed outright leaves its shared memory behind."""
    for how in (signal.SIGTERM, signal.SIGKILL):
        for process in _others_in(group):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(how)
        deadline = time.monotonic() + GRACE_SECONDS
        while _others_in(group) and time.monotonic() < deadline:
            time.sleep(0.1)


def _others_in(group: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return [process for process in members if process.pid != os.getpid()]


def _guard(owner: int, scratch: str, command: list[str]) -> int:
    server = subprocess.Popen(command)
    while os.getppid() == owner and server.poll() is None:
        time.sleep(0.2)
    stop_group(os.getpid())
    if os.getppid() != owner:  # a living owner still wants the log
        shutil.rmtree(scratch, ignore_errors=True)
    return server.wait(GRACE_SECONDS)


if __name__ == "__main__":
    sys.exit(_guard(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))

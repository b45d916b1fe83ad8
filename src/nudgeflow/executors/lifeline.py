"""A stage's process, which saves its work and ends when the flow does, even if that is killed outright."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from setproctitle import setproctitle

from nudgeflow.config.executor import GRACE_SECONDS

GRACE_VARIABLE = "NUDGEFLOW_GRACE_SECONDS"


def run_as_child(command: Callable[[], int], arguments: list[str], environment: dict[str, str]) -> None:
    """Run the command under the title `nudgeflow ARGUMENTS`, in a process group that can be killed as one."""
    os.setsid()
    os.dup2(2, 1)  # standard output is the flow's, for its JSON
    os.environ.update(environment)
    setproctitle(" ".join(["nudgeflow", *arguments]))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # the server that forked it blocks that
    flow = multiprocessing.parent_process()
    assert flow
    stop_with_flow(flow.join, _kill_group)
    try:
        sys.exit(command())
    finally:
        if not flow.is_alive():
            _kill_group()


def stop_with_flow(wait_for_its_end: Callable[[], object], kill: Callable[[], object]) -> None:
    """Once the flow has gone, ask this process to checkpoint and stop. If it takes too long, call `kill`."""

    def watch() -> None:
        wait_for_its_end()
        os.kill(os.getpid(), signal.SIGTERM)  # not its graders, which a step that is updating still needs
        time.sleep(float(os.environ.get(GRACE_VARIABLE, GRACE_SECONDS)))
        kill()

    threading.Thread(target=watch, daemon=True).start()


def _kill_group() -> None:
    os.killpg(0, signal.SIGKILL)

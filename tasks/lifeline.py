"""Ties child processes to their parent, so that none outlives it even when it is killed outright."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time

from setproctitle import setproctitle

GRACE_SECONDS = 60  # for a stage to write its checkpoint
PR_SET_PDEATHSIG = 1


def die_with_parent(how: signal.Signals = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, how)


def run_as_stage_process(arguments: list[str]) -> None:
    """Become `nudgeflow ARGUMENTS`, in a process group of its own that can be killed as one."""
    from nudgeflow.cli import main

    os.setsid()
    os.dup2(2, 1)  # standard output is the flow's, for its JSON
    setproctitle(" ".join(["nudgeflow", *arguments]))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it tidies up
    flow = multiprocessing.parent_process()
    assert flow
    threading.Thread(target=_stop_after, args=(flow,), daemon=True).start()
    try:
        sys.exit(main(arguments))
    finally:
        if not flow.is_alive():
            os.killpg(0, signal.SIGKILL)


def _stop_after(flow: multiprocessing.process.BaseProcess) -> None:
    flow.join()
    os.kill(os.getpid(), signal.SIGTERM)  # not its graders, which training needs to finish the step
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)

"""A stage's process, which saves its work and ends when the flow does, even if that is killed outright."""

import multiprocessing
import os
import signal
import sys
import threading
import time

from setproctitle import setproctitle

GRACE_SECONDS = 60  # for a stage to write its checkpoint


def run_as_stage_process(arguments: list[str], environment: dict[str, str]) -> None:
    """Become `nudgeflow ARGUMENTS`, in a process group of its own that can be killed as one."""
    from nudgeflow.cli import main

    os.setsid()
    os.dup2(2, 1)  # standard output is the flow's, for its JSON
    os.environ.update(environment)
    setproctitle(" ".join(["nudgeflow", *arguments]))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # the server that forked it blocks that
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

"""What a stage's container runs: `nudgeflow ARGUMENTS`, for as long as the flow holds its standard input open."""

import os
import signal
import sys
import threading
import time

from nudgeflow.cli import main
from nudgeflow.stages.code import code_digest
from nudgeflow.stages.graph import Stage
from nudgeflow.tasks.lifeline import GRACE_SECONDS


def _run(flow_code: str, *arguments: str) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it tidies up
    threading.Thread(target=_stop_without_flow, daemon=True).start()
    stage = Stage(arguments[1])
    if code_digest(stage.module) != flow_code:
        print(
            f"{stage.name}: the image has other nudgeflow code than this machine, so no later run will find this "
            "output without starting a container. Build the image again.",
            file=sys.stderr,
        )
    return main(arguments)


def _stop_without_flow() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)  # training writes a checkpoint first
    time.sleep(GRACE_SECONDS)
    os._exit(128 + signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(_run(*sys.argv[1:]))

"""What a stage's container runs: `nudgeflow ARGUMENTS`, for as long as the flow holds its standard input open."""

import json
import os
import signal
import sys

from nudgeflow.cli import main
from nudgeflow.executors.lifeline import stop_with_flow
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.graph import Stage

STALE = "The image has other nudgeflow code than the flow, so its outputs will not count as cached. Rebuild it."


def _run(flow_code: str, *arguments: str) -> int:
    os.environ.update(json.loads(sys.stdin.readline()))
    # The flow sends nothing more, so a read returns when it has gone.
    stop_with_flow(lambda: os.read(0, 1), kill=lambda: os._exit(128 + signal.SIGKILL))
    stage = Stage(arguments[1])
    print(f"{stage.name}: in {os.environ['NUDGEFLOW_IMAGE']}", file=sys.stderr)
    if code_digest(stage.module) != flow_code:
        print(STALE, file=sys.stderr)
    return main(arguments)


if __name__ == "__main__":
    sys.exit(_run(*sys.argv[1:]))

"""What a stage's container runs: one attempt, for as long as the flow holds its standard input open."""

import json
import os
import signal
import sys
from pathlib import Path

from nudgeflow.executors.attempt import run_attempt, stop_with_flow
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.graph import Stage

STALE = "The image has other nudgeflow code than the flow, so its outputs will not count as cached. Rebuild it."


def _run(flow_code: str, *arguments: str) -> int:
    _, name, _, request = arguments  # stage NAME --request FILE
    os.environ.update(json.loads(sys.stdin.readline()))
    # The flow sends nothing more, so a read returns when it has gone.
    stop_with_flow(lambda: os.read(0, 1), kill=lambda: os._exit(128 + signal.SIGKILL))
    stage = Stage(name)
    print(f"{stage.name}: in {os.environ['NUDGEFLOW_IMAGE']}", file=sys.stderr)
    if code_digest(stage.module) != flow_code:
        print(STALE, file=sys.stderr)
    return run_attempt(name, Path(request))


if __name__ == "__main__":
    sys.exit(_run(*sys.argv[1:]))

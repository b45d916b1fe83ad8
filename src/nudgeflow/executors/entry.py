"""What a stage's process or container runs: it reads the request, runs the stage and writes the reply.

It stops if the flow that started it dies.
"""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from setproctitle import setproctitle

from nudgeflow.config.executor import GRACE_SECONDS
from nudgeflow.errors import InputError, disk_was_full
from nudgeflow.executors.base import require_gpus
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.progress import heartbeat
from nudgeflow.pipeline.request import Reply, StageRequest, heartbeat_path, reply_path
from nudgeflow.pipeline.stage import Stage
from nudgeflow.redaction import print_traceback
from nudgeflow.system.commands import exit_on_sigterm, exit_status, quieten_dependencies
from nudgeflow.system.files import write_json
from nudgeflow.workspace.repository import Workspace

GRACE_VARIABLE = "NUDGEFLOW_GRACE_SECONDS"
STALE = "The image has other nudgeflow code than the flow, so its outputs will not count as cached. Rebuild it."


def run_as_child(command: Callable[[], int], arguments: list[str], environment: dict[str, str]) -> None:
    """Run the command under the title `nudgeflow ARGUMENTS`, in a process group that can be killed as one."""
    os.setsid()
    os.dup2(2, 1)  # standard output is the flow's, for its JSON
    os.environ.update(environment)
    setproctitle(" ".join(["nudgeflow", *arguments]))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # the server that forked it blocks that
    flow = multiprocessing.parent_process()
    assert flow
    _stop_with_flow(flow.join, _kill_group)
    try:
        sys.exit(command())
    finally:
        if not flow.is_alive():
            _kill_group()


def _run_in_container(flow_code: str, *arguments: str) -> int:
    """Run one attempt, for as long as the flow holds the container's standard input open."""
    _, name, _, request = arguments  # stage NAME --request FILE
    os.environ.update(json.loads(sys.stdin.readline()))
    # The flow sends nothing more, so a read returns when it has gone.
    _stop_with_flow(lambda: os.read(0, 1), kill=lambda: os._exit(128 + signal.SIGKILL))
    stage = Stage(name)
    print(f"{stage.name}: in {os.environ['NUDGEFLOW_IMAGE']}", file=sys.stderr)
    if code_digest(stage.module) != flow_code:
        print(STALE, file=sys.stderr)
    return run_attempt(name, Path(request))


def _stop_with_flow(wait_for_flow: Callable[[], object], kill: Callable[[], object]) -> None:
    """Once the flow has gone, ask this process to checkpoint and stop. If it takes too long, call `kill`."""

    def watch() -> None:
        wait_for_flow()
        os.kill(os.getpid(), signal.SIGTERM)  # not its graders, which a step that is updating still needs
        time.sleep(float(os.environ.get(GRACE_VARIABLE, GRACE_SECONDS)))
        kill()

    threading.Thread(target=watch, daemon=True).start()


def _kill_group() -> None:
    os.killpg(0, signal.SIGKILL)


def run_attempt(name: str, request: Path) -> int:
    """All that `nudgeflow stage NAME --request FILE` does. Returns the exit status."""
    quieten_dependencies()
    exit_on_sigterm()
    return exit_status(lambda: _run_and_reply(name, request.absolute()))


def _run_and_reply(name: str, path: Path) -> int:
    if not path.is_file():
        raise InputError(f"{name} did not start: {path} is gone, as after a run was stopped. Run again to resume.")
    try:
        reply = Reply(key=_run_request(name, path))
    except Exception as error:
        reply = Reply.failure(error)
        if not reply.error and not disk_was_full(error):
            print_traceback(error)
    try:
        write_json(reply_path(path), reply.model_dump())
    except OSError as error:
        print(f"{name}: {reply.message or Reply.failure(error).message}", file=sys.stderr)
        return 1
    return 0 if reply.key else 2 if reply.error == InputError.__name__ else 1


def _run_request(name: str, path: Path) -> str:
    """Do what the flow's request asks, and return the output's key."""
    request = StageRequest.model_validate_json(path.read_bytes())
    pipeline = Pipeline(Workspace.enter(), request.whole_params())
    with heartbeat(heartbeat_path(path), pipeline.settings.executor.heartbeat_seconds) as beat:
        from nudgeflow.pipeline.runner import execute_stage

        os.environ[GRACE_VARIABLE] = str(pipeline.settings.executor.grace_seconds)
        require_gpus(pipeline.settings, name)
        stage = pipeline.stage(name)
        for earlier in pipeline.before(stage):
            pipeline.adopt(earlier.name, request.finished[earlier.name])
        return execute_stage(pipeline, stage, request.tags, beat).key


if __name__ == "__main__":
    sys.exit(_run_in_container(*sys.argv[1:]))

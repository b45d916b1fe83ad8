"""The stage's side of an attempt: reads the flow's request, runs the stage, and leaves the reply."""

import os
import sys
from pathlib import Path

from nudgeflow.executors.gpus import require_gpus
from nudgeflow.executors.lifeline import GRACE_VARIABLE
from nudgeflow.pipeline.heartbeat import heartbeat
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import Reply, StageRequest, heartbeat_path, reply_path
from nudgeflow.system.commands import exit_on_sigterm, exit_status
from nudgeflow.system.environment import quieten_dependencies
from nudgeflow.system.errors import InputError, disk_was_full
from nudgeflow.system.files import write_json
from nudgeflow.system.redaction import print_traceback
from nudgeflow.workspace.repository import Workspace


def run_attempt(name: str, request: Path) -> int:
    """All that `nudgeflow stage NAME --request FILE` does. Returns the exit status."""
    quieten_dependencies()
    exit_on_sigterm()
    return exit_status(lambda: _reply(name, request.absolute()))


def _reply(name: str, path: Path) -> int:
    if not path.is_file():
        raise InputError(f"{name} did not start: {path} is gone, as after a run was stopped. Run again to resume.")
    try:
        reply = Reply(key=_fulfil(name, path))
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


def _fulfil(name: str, path: Path) -> str:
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

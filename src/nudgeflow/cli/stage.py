"""`nudgeflow stage`: what the flow's executors and dvc.yaml call."""

import argparse
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nudgeflow.cli.run import add_set_option
from nudgeflow.system.errors import InputError, disk_was_full
from nudgeflow.system.redaction import print_traceback

if TYPE_CHECKING:
    from nudgeflow.pipeline.graph import Stage
    from nudgeflow.pipeline.pipeline import Pipeline

EXAMPLES = """examples:
  nudgeflow stage ingest
  nudgeflow stage rl:guided --set rl.phases.0.steps=50"""


def add_commands(commands: Any) -> None:
    summary = "run one stage unless it is cached, and print its folder"
    parser = commands.add_parser("stage", help=summary, description=summary, epilog=EXAMPLES)
    parser.add_argument("name", metavar="NAME", help="such as prepare, sft or rl:guided")
    mode = parser.add_mutually_exclusive_group()
    add_set_option(mode)
    mode.add_argument("--dvc", action="store_true", help="as dvc.yaml calls it: leave a receipt for DVC to track")
    mode.add_argument("--request", metavar="FILE", type=Path, help="as the flow calls it: settings and inputs to use")
    parser.set_defaults(handler=_stage)


def _stage(arguments: argparse.Namespace) -> int | None:
    # So that it tidies up; and a container's first process would ignore the signal otherwise.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if arguments.request:
        return _for_flow(arguments.name, arguments.request.absolute())
    from nudgeflow.pipeline.pipeline import Pipeline
    from nudgeflow.workspace.datasets import provide_datasets

    pipeline = Pipeline.load(arguments.overrides)
    provide_datasets(pipeline.workspace, pipeline.settings)
    (_for_dvc if arguments.dvc else _alone)(pipeline, arguments.name)
    return None


def _alone(pipeline: "Pipeline", name: str) -> None:
    stage = pipeline.stage(name)
    for earlier in pipeline.before(stage):
        if not pipeline.find(earlier):
            raise InputError(f"{name} comes after {earlier.name}: run `nudgeflow stage {earlier.name}` first.")
    _update(pipeline, stage)
    print(pipeline.folder(stage.name))


def _for_dvc(pipeline: "Pipeline", name: str) -> None:
    """DVC read dvc.yaml before we could bring it into step, so it may miss a new phase or ask for an old one."""
    from nudgeflow.pipeline.dvcfile import receipt, sync_dvc_file
    from nudgeflow.system.files import write_json

    if sync_dvc_file(pipeline.workspace):
        print("dvc.yaml was out of date, and is rewritten: commit it. The stages follow params.yaml.", file=sys.stderr)
    path = pipeline.workspace.root / receipt(name)
    if name not in [stage.slug for stage in pipeline.stages]:
        print(f"{name}: no longer in params.yaml", file=sys.stderr)
        write_json(path, {"stage": name, "key": None})
        return
    stage = pipeline.stage(name)
    for earlier in pipeline.before(stage):
        if not pipeline.find(earlier):
            _update(pipeline, earlier)
    _update(pipeline, stage)
    folder = pipeline.folder(stage.name).relative_to(pipeline.workspace.root)
    write_json(path, {"stage": stage.name, "key": folder.name, "path": folder.as_posix()})


def _for_flow(name: str, path: Path) -> int:
    from nudgeflow.pipeline.request import Reply, reply_path
    from nudgeflow.system.files import write_json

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
    from nudgeflow.pipeline.heartbeat import heartbeat
    from nudgeflow.pipeline.pipeline import Pipeline
    from nudgeflow.pipeline.request import StageRequest, heartbeat_path
    from nudgeflow.workspace.repository import Workspace

    request = StageRequest.model_validate_json(path.read_bytes())
    pipeline = Pipeline(Workspace.enter(), request.whole_params())
    with heartbeat(heartbeat_path(path), pipeline.settings.executor.heartbeat_seconds) as beat:
        from nudgeflow.pipeline.runner import execute_stage

        stage = pipeline.stage(name)
        for earlier in pipeline.before(stage):
            pipeline.adopt(earlier.name, request.finished[earlier.name])
        return execute_stage(pipeline, stage, request.tags, beat).key


def _update(pipeline: "Pipeline", stage: "Stage") -> None:
    if pipeline.find(stage):
        print(f"{stage.name}: cached", file=sys.stderr)
        return
    print(f"{stage.name}: running", file=sys.stderr, flush=True)
    from nudgeflow.pipeline.runner import execute_stage

    manifest = execute_stage(pipeline, stage, {})
    for line in [*manifest.notes, *([manifest.result["reason"]] if stage.kind == "gate" else [])]:
        print(line, file=sys.stderr)

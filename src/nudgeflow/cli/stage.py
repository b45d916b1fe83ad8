"""`nudgeflow stage`: what the flow's executors and dvc.yaml call."""

import argparse
import sys

from nudgeflow.errors import InputError
from nudgeflow.executors.attempt import run_attempt
from nudgeflow.pipeline.graph import Stage
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.scaffold import receipt, sync_dvc_file
from nudgeflow.system.commands import exit_on_sigterm
from nudgeflow.system.files import write_json
from nudgeflow.workspace.datasets import provide_datasets


def update_stage(arguments: argparse.Namespace) -> int | None:
    if arguments.request:
        return run_attempt(arguments.name, arguments.request)
    exit_on_sigterm()
    pipeline = Pipeline.load(arguments.overrides)
    provide_datasets(pipeline.workspace, pipeline.settings)
    (_for_dvc if arguments.dvc else _alone)(pipeline, arguments.name)
    return None


def _alone(pipeline: Pipeline, name: str) -> None:
    stage = pipeline.stage(name)
    for earlier in pipeline.before(stage):
        if not pipeline.find(earlier):
            raise InputError(f"{name} comes after {earlier.name}: run `nudgeflow stage {earlier.name}` first.")
    update(pipeline, stage)
    print(pipeline.folder(stage.name))


def _for_dvc(pipeline: Pipeline, name: str) -> None:
    """DVC read dvc.yaml before we could bring it into step, so it may miss a new phase or ask for an old one."""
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
            update(pipeline, earlier)
    update(pipeline, stage)
    folder = pipeline.folder(stage.name).relative_to(pipeline.workspace.root)
    write_json(path, {"stage": stage.name, "key": folder.name, "path": folder.as_posix()})


def update(pipeline: Pipeline, stage: Stage, is_tracked: bool = True) -> None:
    if pipeline.find(stage):
        print(f"{stage.name}: cached", file=sys.stderr)
        return
    print(f"{stage.name}: running", file=sys.stderr, flush=True)
    from nudgeflow.pipeline.runner import execute_stage

    manifest = execute_stage(pipeline, stage, {} if is_tracked else None)
    for line in [*manifest.notes, *([manifest.result["reason"]] if stage.kind == "gate" else [])]:
        print(line, file=sys.stderr)

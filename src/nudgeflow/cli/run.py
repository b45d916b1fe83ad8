"""`nudgeflow run`."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from nudgeflow.cli.services import flow_services
from nudgeflow.cli.tables import print_summary, print_table
from nudgeflow.pipeline.overrides import conceal, resolve_run
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.preflight import check_fit
from nudgeflow.pipeline.summary import cached_summary, plan_run
from nudgeflow.workspace.datasets import provide_datasets


def run(arguments: argparse.Namespace) -> None:
    (_plan if arguments.dry_run else _run)(arguments)


def _load(overrides: list[str]) -> Pipeline:
    return _ready(Pipeline.load(overrides))


def _ready(pipeline: Pipeline) -> Pipeline:
    provide_datasets(pipeline.workspace, pipeline.settings)
    pipeline.check_sources()
    return pipeline


def _plan(arguments: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):
        steps = plan_run(_load(arguments.overrides))
    if arguments.json:
        print(json.dumps({"stages": steps}))
    else:
        print_table(["stage", "status", "why"], [[step["name"], step["status"], step["reason"]] for step in steps])


def _run(arguments: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr), resolve_run(arguments.overrides) as pipeline:
        summary = cached_summary(_ready(pipeline))  # as the flow would find, but with no server to wait for
        if summary is None:
            waiting = [stage for stage in pipeline.stages if stage.name not in pipeline.finished]
            check_fit(pipeline.workspace, pipeline.settings, waiting)
            with flow_services(pipeline):
                from nudgeflow.flows.retrain import retrain

                summary = retrain(conceal(arguments.overrides))
    if arguments.json:
        print(json.dumps(summary))
    else:
        print_summary(summary)

"""`nudgeflow run`."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from nudgeflow.cli.services import flow_services
from nudgeflow.cli.tables import print_summary, print_table
from nudgeflow.pipeline.overrides import conceal
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.plan import plan_run
from nudgeflow.pipeline.summary import cached_summary
from nudgeflow.tracking.notify import notifying_failure
from nudgeflow.workspace.datasets import provide_datasets


def run(arguments: argparse.Namespace) -> None:
    (_plan if arguments.dry_run else _run)(arguments)


def _load(overrides: list[str]) -> Pipeline:
    pipeline = Pipeline.load(overrides)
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
    with redirect_stdout(sys.stderr), notifying_failure(arguments.overrides):
        pipeline = _load(arguments.overrides)
        summary = cached_summary(pipeline)  # as the flow would find, but with no server to wait for
        if summary is None:
            with flow_services(pipeline):
                from nudgeflow.flows.retrain import retrain

                summary = retrain(conceal(arguments.overrides))
    if arguments.json:
        print(json.dumps(summary))
    else:
        print_summary(summary)

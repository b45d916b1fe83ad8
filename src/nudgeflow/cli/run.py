"""`nudgeflow run`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nudgeflow.pipeline.pipeline import Pipeline

EXAMPLES = """examples:
  nudgeflow run
  nudgeflow run --dry-run --set data.train=mine
  nudgeflow run --set 'rl.phases=[{method: grpo, steps: 60}]' --json"""


def add_commands(commands: Any) -> None:
    summary = "retrain, evaluate, and promote the model if it is better"
    parser = commands.add_parser("run", help=summary, epilog=EXAMPLES)
    add_set_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="show which stages would run, and why")
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    parser.set_defaults(handler=lambda arguments: (_plan if arguments.dry_run else _run)(arguments))


def add_set_option(parser: Any) -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        metavar="KEY=YAML",
        action="append",
        default=[],
        help="override params.yaml this once, as in data.train=mine or rl.phases.-1.steps=50",
    )


def _load(overrides: list[str]) -> "Pipeline":
    from nudgeflow.pipeline.pipeline import Pipeline
    from nudgeflow.workspace.datasets import provide_datasets

    pipeline = Pipeline.load(overrides)
    provide_datasets(pipeline.workspace, pipeline.settings)
    pipeline.check_sources()
    return pipeline


def _plan(arguments: argparse.Namespace) -> None:
    from nudgeflow.cli.tables import print_table
    from nudgeflow.pipeline.plan import plan_run

    with redirect_stdout(sys.stderr):
        steps = plan_run(_load(arguments.overrides))
    if arguments.json:
        print(json.dumps({"stages": steps}))
    else:
        print_table(["stage", "status", "why"], [[step["name"], step["status"], step["reason"]] for step in steps])


def _run(arguments: argparse.Namespace) -> None:
    from nudgeflow.cli.tables import print_summary
    from nudgeflow.pipeline.summary import cached_summary
    from nudgeflow.tasks.overrides import conceal
    from nudgeflow.tasks.services import flow_services
    from nudgeflow.tracking.notify import notifying_failure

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

"""`nudgeflow compare`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from nudgeflow.cli.run import add_set_option
from nudgeflow.system.errors import InputError

if TYPE_CHECKING:
    from nudgeflow.comparison.trials import Plan

METHOD = """a preset, your own loss as module:function, a phase or a list of phases in YAML, or `schedule` for
rl.phases; NAME= before it names it. The first is the baseline"""
EXAMPLES = """examples:
  nudgeflow compare grpo mintrl nfpo --seeds 5 --steps 60
  nudgeflow compare grpo schedule my_losses:cispo --json
  nudgeflow compare grpo 'fast={method: grpo, learning_rate: 1e-4}' --first-seed 100 --validation-only
  nudgeflow compare grpo 'both=[{method: mintrl, steps: 40}, {method: nfpo, steps: 20}]' --steps 60"""


def add_commands(commands: Any) -> None:
    summary = "train several methods with several seeds, and show which helps"
    parser = commands.add_parser("compare", help=summary, epilog=EXAMPLES)
    parser.add_argument("methods", metavar="METHOD", nargs="+", help=METHOD)
    parser.add_argument("--seeds", metavar="N", type=int, default=3, help="runs of each method (default: 3)")
    parser.add_argument("--first-seed", metavar="N", type=int, default=0, help="where the seeds start (default: 0)")
    parser.add_argument("--steps", metavar="N", type=int, help="of a method that gives none (default: rl.phases' sum)")
    parser.add_argument("--validation-only", action="store_true", help="score no benchmark, as when tuning")
    parser.add_argument("--cpu-time", action="store_true", help="compare by CPU time, which other load distorts less")
    add_set_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    parser.set_defaults(handler=_compare)


def _compare(arguments: argparse.Namespace) -> None:
    from nudgeflow.cli.tables import print_table
    from nudgeflow.comparison.tables import tables

    with redirect_stdout(sys.stderr):
        result = _result(_plan(arguments))
    if arguments.json:
        print(json.dumps(result))
        return
    print()
    for table in tables(result):
        print_table(*table)
    count = len(result["seeds"])
    print(f"Intervals are over {count} seeds, from one SFT model." if count > 1 else "One seed gives no intervals.")
    print(f"The plots are in {result['path']}, and in `nudgeflow ui`.")


def _plan(arguments: argparse.Namespace) -> "Plan":
    from nudgeflow.comparison.trials import Plan

    for option, lowest in (("seeds", 1), ("first_seed", 0), ("steps", 1)):
        if (value := getattr(arguments, option)) is not None and value < lowest:
            raise InputError(f"--{option.replace('_', '-')} is {value}. Give {lowest} or more.")
    return Plan(
        methods=arguments.methods,
        seeds=list(range(arguments.first_seed, arguments.first_seed + arguments.seeds)),
        steps=arguments.steps,
        validation_only=arguments.validation_only,
        clock="cpu_seconds" if arguments.cpu_time else "seconds",
        overrides=arguments.overrides,
    )


def _result(plan: "Plan") -> dict[str, Any]:
    from nudgeflow.comparison.trials import RESULT, Comparison
    from nudgeflow.system.files import read_json
    from nudgeflow.tasks.services import flow_services
    from nudgeflow.workspace.datasets import provide_datasets

    comparison = Comparison(plan)
    provide_datasets(comparison.pipeline.workspace, comparison.pipeline.settings)
    comparison.check_sources()
    if comparison.is_reported():
        return dict(read_json(comparison.folder / RESULT))
    with flow_services(comparison.pipeline):
        from nudgeflow.flows.compare import compare

        return compare(plan)

"""`nudgeflow compare`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from nudgeflow.cli.services import flow_services
from nudgeflow.cli.tables import print_table
from nudgeflow.comparison.results import tables
from nudgeflow.comparison.trials import RESULT, Study, StudyPlan
from nudgeflow.errors import InputError
from nudgeflow.system.files import read_json
from nudgeflow.workspace.datasets import provide_datasets


def compare(arguments: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):
        result = _result(_plan(arguments))
    if arguments.json:
        print(json.dumps(result))
        return
    print()
    for table in tables(result):
        print_table(*table)
    count = len(result["seeds"])
    start = "each with its own SFT" if "sft" in result["runs"][0]["stages"] else "from one SFT model"
    print(f"Intervals are over {count} seeds, {start}." if count > 1 else "One seed gives no intervals.")
    print(f"The plots are in {result['path']}, and in `nudgeflow ui`.")


def _plan(arguments: argparse.Namespace) -> StudyPlan:
    for option, lowest in (("seeds", 1), ("first_seed", 0), ("steps", 1)):
        if (value := getattr(arguments, option)) is not None and value < lowest:
            raise InputError(f"--{option.replace('_', '-')} is {value}. Give {lowest} or more.")
    return StudyPlan(
        methods=arguments.methods,
        seeds=list(range(arguments.first_seed, arguments.first_seed + arguments.seeds)),
        steps=arguments.steps,
        validation_only=arguments.validation_only,
        clock="cpu_seconds" if arguments.cpu_time else "seconds",
        overrides=arguments.overrides,
    )


def _result(plan: StudyPlan) -> dict[str, Any]:
    study = Study(plan)
    provide_datasets(study.pipeline.workspace, study.pipeline.settings)
    study.check_sources()
    if study.is_reported():
        return dict(read_json(study.folder / RESULT))
    with flow_services(study.pipeline):
        from nudgeflow.flows.compare import compare as compare_flow

        return compare_flow(plan)

"""`nudgeflow doctor`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from nudgeflow.cli.run import add_set_option

EXAMPLES = """The exit status is 1 if a check fails. A warning is about something that these settings can run without.

examples:
  nudgeflow doctor
  nudgeflow doctor --set executor.kind=docker"""


def add_commands(commands: Any) -> None:
    summary = "check the GPU, engine, sandbox, servers, remotes and disk"
    parser = commands.add_parser("doctor", help=summary, epilog=EXAMPLES)
    add_set_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    from nudgeflow.pipeline.pipeline import Pipeline
    from nudgeflow.tasks.doctor import examine

    with redirect_stdout(sys.stderr):
        findings = examine(Pipeline.load(arguments.overrides))
    if arguments.json:
        print(json.dumps({"checks": [asdict(finding) for finding in findings]}))
    else:
        for finding in findings:
            print(f"{finding.status:<8} {finding.name:<10} {finding.message}")
    return int(any(finding.status == "failed" for finding in findings))

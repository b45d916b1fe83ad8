"""The `nudgeflow` command. Each module adds its commands, and imports what is slow only when one runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from nudgeflow.cli import (
    approve,
    compare,
    data,
    deploy,
    doctor,
    editors,
    gc,
    grade,
    methods,
    registry,
    run,
    stage,
    ui,
    workspace,
)
from nudgeflow.system.environment import quieten_dependencies
from nudgeflow.system.errors import FatalError, InputError, disk_was_full

EXAMPLES = """examples:
  nudgeflow init team && cd team
  nudgeflow data add mine problems.csv
  nudgeflow run --set data.train=mine
  nudgeflow ui"""
DATA_EXAMPLES = """examples:
  nudgeflow data check problems.xlsx
  nudgeflow data add mine problems.xlsx
  nudgeflow data diff mine newer.csv"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0 when it finished, 2 for bad settings or data, 1 for anything else."""
    quieten_dependencies()
    arguments = build_parser().parse_args(argv)
    try:
        return arguments.handler(arguments) or 0
    except (InputError, FatalError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Stopped. The same command takes up where this one left off.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `nudgeflow data show FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if not disk_was_full(error):
            raise
        print("error: a disk is full. Make room (see `nudgeflow gc`); the same command then resumes.", file=sys.stderr)
        return 1


class Parser(argparse.ArgumentParser):
    """Keeps the line breaks of examples. Each command's parser is of this class too."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.formatter_class = argparse.RawDescriptionHelpFormatter


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="nudgeflow",
        description="Retrain a language model, and promote it only on evidence.",
        epilog=EXAMPLES,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (workspace, run, compare, stage, grade, methods, registry, approve, ui, deploy, doctor, gc):
        module.add_commands(commands)
    datasets = commands.add_parser("data", help="add, check, show and compare datasets", epilog=DATA_EXAMPLES)
    data_commands = datasets.add_subparsers(title="commands", metavar="COMMAND", required=True)
    workspace.add_data_commands(data_commands)
    data.add_commands(data_commands)
    editors.add_commands(commands, parser)
    return parser

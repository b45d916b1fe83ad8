"""The `nudgeflow` command. Each module adds its commands, and imports what is slow only when one runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from nudgeflow.environment import quieten_dependencies
from nudgeflow.errors import FatalError, InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0 when it finished, 2 for bad settings or data, 1 for anything else."""
    quieten_dependencies()
    arguments = build_parser().parse_args(argv)
    try:
        return arguments.handler(arguments) or 0
    except (InputError, FatalError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # as in `nudgeflow data show FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nudgeflow")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    data = commands.add_parser("data", help="add, check, show and compare datasets")
    data_commands = data.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, subparsers in (("data", data_commands), ("grade", commands)):
        if find_spec(f"nudgeflow.cli.{name}"):
            import_module(f"nudgeflow.cli.{name}").add_commands(subparsers)
    return parser

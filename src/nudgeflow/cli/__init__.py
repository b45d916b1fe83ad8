"""The `nudgeflow` command. arguments.py declares the commands, and the other modules carry them out."""

import argparse
from collections.abc import Sequence
from typing import Any

from nudgeflow.cli import arguments
from nudgeflow.system.commands import exit_status, quieten_dependencies

EXAMPLES = """examples:
  nudgeflow init team && cd team
  nudgeflow data add mine problems.csv
  nudgeflow run
  nudgeflow ui"""
DATA_EXAMPLES = """examples:
  nudgeflow data check problems.xlsx
  nudgeflow data add mine problems.xlsx
  nudgeflow data diff mine newer.csv"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0 when it finished, 2 for bad settings or data, 1 for anything else."""
    quieten_dependencies()
    given = build_parser().parse_args(argv)
    return exit_status(lambda: given.handler(given))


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
    for add_commands in arguments.COMMANDS:
        add_commands(commands)
    datasets = commands.add_parser("data", help="add, check, show and compare datasets", epilog=DATA_EXAMPLES)
    data_commands = datasets.add_subparsers(title="commands", metavar="COMMAND", required=True)
    arguments.add_data_add(data_commands)
    arguments.add_data_inspection(data_commands)
    arguments.add_schema_and_completion(commands, parser)
    return parser

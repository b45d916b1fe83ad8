"""`nudgeflow methods`."""

import argparse
import json
from typing import Any

EXAMPLES = """examples:
  nudgeflow methods
  nudgeflow run --set 'rl.phases=[{method: nfpo, steps: 60}]'"""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("methods", help="list the RL presets and their four parts", epilog=EXAMPLES)
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    parser.set_defaults(handler=_methods)


def _methods(arguments: argparse.Namespace) -> None:
    from nudgeflow.cli.tables import print_table
    from nudgeflow.config.methods import describe_presets

    presets = describe_presets()
    if arguments.json:
        print(json.dumps(presets))
    else:
        print_table(list(presets[0]), [list(preset.values()) for preset in presets])

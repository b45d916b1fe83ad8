"""`nudgeflow ui`."""

import argparse
from typing import Any

EXAMPLES = """examples:
  nudgeflow ui
  nudgeflow ui --no-browser --mlflow-port 5001"""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "ui", help="serve the MLflow and Prefect UIs on loopback, until Ctrl-C", epilog=EXAMPLES
    )
    parser.add_argument("--mlflow-port", type=int, metavar="PORT", help="by default 5000, or any free port")
    parser.add_argument("--prefect-port", type=int, metavar="PORT", help="by default 4200, or any free port")
    parser.add_argument("--no-browser", action="store_true", help="only print the addresses")
    parser.set_defaults(handler=_ui)


def _ui(arguments: argparse.Namespace) -> None:
    from nudgeflow.tasks.ui_servers import serve_uis
    from nudgeflow.workspace.repository import Workspace

    serve_uis(Workspace.enter(), arguments.mlflow_port, arguments.prefect_port, browse=not arguments.no_browser)

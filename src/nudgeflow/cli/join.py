"""`nudgeflow join`: lends this host to the training stages that another host runs in the same workspace."""

import argparse
import sys
from contextlib import suppress

from nudgeflow.errors import FatalError
from nudgeflow.training.ranks import join_hosts
from nudgeflow.workspace.repository import Workspace


def join(arguments: argparse.Namespace) -> None:
    workspace = Workspace.enter()
    print("Waiting for a training stage that needs this host. Ctrl-C stops it.", file=sys.stderr, flush=True)
    with suppress(KeyboardInterrupt):
        if (status := join_hosts(workspace.state("hosts"), arguments.once)) and arguments.once:
            raise FatalError(f"This host's ranks ended with status {status}.")

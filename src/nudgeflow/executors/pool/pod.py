"""The pods of an indexed Job. The first runs the stage, and the others join its torchrun through the shared scratch."""

import atexit
import os
import shutil
import sys
import time
from pathlib import Path

from nudgeflow.system.commands import exit_on_sigterm
from nudgeflow.workspace.repository import STATE


def enter_pod() -> None:
    """Returns only in the first pod, in a folder of this attempt's own."""
    folder = Path.cwd() / os.environ["PREFECT__FLOW_RUN_ID"]
    if os.environ["JOB_COMPLETION_INDEX"] != "0":
        sys.exit(_join(folder))
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _join(folder: Path) -> int:
    exit_on_sigterm()
    from nudgeflow.training.ranks import join_hosts

    while not (rendezvous_folder := next(folder.glob(f"*/{STATE}/hosts"), None)):
        time.sleep(0.5)
    os.chdir(rendezvous_folder.parents[1])  # the workspace, which has the plugins
    return join_hosts(rendezvous_folder, once=True)

"""The command that a worker starts for each flow run. It prepares the process, then runs Prefect's engine."""

import atexit
import os
import runpy
import shutil
import signal
import sys
import time
from pathlib import Path

from nudgeflow.system.commands import exit_on_sigterm, quieten_dependencies
from nudgeflow.system.processes import die_with_parent

DETACH_VARIABLE = "NUDGEFLOW_DETACH"  # set by `deploy --serve`, whose runs must not get the terminal's signals


def main() -> None:
    if os.environ.pop(DETACH_VARIABLE, None):
        os.setsid()
        die_with_parent(signal.SIGTERM)
    # A Docker worker passes on a variable that it lacks as an empty one, which clients would take for a value.
    for name in [name for name, value in os.environ.items() if not value]:
        if name.startswith(("AWS_", "MLFLOW_", "HF_", "VLLM_")):
            del os.environ[name]
    quieten_dependencies()
    if "JOB_COMPLETION_INDEX" in os.environ:
        _enter_pod()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or Prefect dies before it records how the run ended
    runpy.run_module("prefect.engine", run_name="__main__")


def _enter_pod() -> None:
    """A Kubernetes Job's first pod runs the stage, in a folder of its own. The others join its torchrun, and exit."""
    folder = Path.cwd() / os.environ["PREFECT__FLOW_RUN_ID"]
    if os.environ["JOB_COMPLETION_INDEX"] != "0":
        sys.exit(_join_first_pod(folder))
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _join_first_pod(folder: Path) -> int:
    exit_on_sigterm()
    from nudgeflow.training.ranks import join_hosts
    from nudgeflow.workspace.repository import STATE

    while not (rendezvous_folder := next(folder.glob(f"*/{STATE}/hosts"), None)):
        time.sleep(0.5)
    os.chdir(rendezvous_folder.parents[1])  # the workspace, which has the plugins
    return join_hosts(rendezvous_folder, once=True)


if __name__ == "__main__":
    main()

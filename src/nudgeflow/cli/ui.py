"""The command that serves the UIs of MLflow and Prefect."""

import os
import signal
import subprocess
import sys
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from nudgeflow.cli.options import Port, load_settings
from nudgeflow.cli.servers import LOOPBACK, free_port, is_up
from nudgeflow.errors import FatalError, InputError
from nudgeflow.redaction import without_credentials
from nudgeflow.system.processes import die_with_parent
from nudgeflow.workspace.repository import Workspace


def ui(*, mlflow_port: Port = None, prefect_port: Port = None, no_browser: bool = False) -> None:
    """Serve the MLflow and Prefect UIs on loopback, until Ctrl-C.

    Where the environment names a server, it prints that address instead of starting one.

    For example:
      nudgeflow ui
      nudgeflow ui --no-browser --mlflow-port 5001

    Args:
        mlflow_port: By default 5000, or any free port.
        prefect_port: By default 4200, or any free port.
        no_browser: Only print the addresses.
    """
    workspace = Workspace.enter()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    addresses = {"MLflow": workspace.tracking_uri, "Prefect": os.environ.get("PREFECT_API_URL", "")}
    servers, page = {}, _runs_page(workspace)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        for name, port in (("MLflow", free_port(mlflow_port, 5000)), ("Prefect", free_port(prefect_port, 4200))):
            if not addresses[name].startswith("http"):
                addresses[name] = f"http://{LOOPBACK}:{port}"
                servers[name] = stack.enter_context(_ui_server(workspace, name, port))
        for name, address in addresses.items():
            while name in servers and not is_up(address):
                _check_alive(workspace, servers)
            addresses[name] = without_credentials(address).removesuffix("/api")
            print(f"{name}: {addresses[name]}", flush=True)
        runs = addresses["MLflow"].rstrip("/") + page
        print(f"The runs: {runs}", flush=True)
        if sys.stdout.isatty() and not no_browser:
            webbrowser.open(addresses["Prefect"])
            webbrowser.open(runs)
        if servers:
            print("Ctrl-C stops them.", flush=True)
        while servers:
            _check_alive(workspace, servers)


def _runs_page(workspace: Workspace) -> str:
    """MLflow's own first page is about traces, of which we have none."""
    from mlflow.exceptions import MlflowException

    from nudgeflow.tracking.tracker import Tracker, server_is_away

    with suppress(InputError, MlflowException):  # the UI may work where the settings or our login do not
        name = load_settings(workspace).tracking.model_name
        if not server_is_away(workspace):
            return f"/#/experiments/{Tracker(workspace, name).experiment_id}/runs?workflowType=machine_learning"
    return "/#/experiments"


@contextmanager
def _ui_server(workspace: Workspace, name: str, port: int) -> Iterator[subprocess.Popen[bytes]]:
    if name == "MLflow":
        command = ["mlflow", "server", "--backend-store-uri", workspace.tracking_uri, "--workers", "1"]
        command += ["--artifacts-destination", str(workspace.state("mlflow", "artifacts"))]
        environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    else:
        command = ["prefect", "server", "start"]
        api = f"http://{LOOPBACK}:{port}/api"
        environment = {"PREFECT_HOME": str(workspace.state("prefect")), "PREFECT_API_URL": api}
    with (workspace.state("logs") / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *command, "--host", LOOPBACK, "--port", str(port)],
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=partial(die_with_parent, signal.SIGTERM),
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _check_alive(workspace: Workspace, servers: dict[str, subprocess.Popen[bytes]]) -> None:
    time.sleep(0.5)
    for name, process in servers.items():
        if process.poll() is not None:
            raise FatalError(f"The {name} server stopped. See {workspace.state('logs') / name}.log.")

"""Starts an embedded Prefect server, and checks the ports and servers that commands use.

Prefect can start a server itself, but only after its own slow import, and that one outlives a killed run.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from urllib.request import getproxies

from nudgeflow.errors import FatalError, InputError
from nudgeflow.redaction import without_credentials
from nudgeflow.system.commands import long_lived_objects
from nudgeflow.system.processes import die_with_parent
from nudgeflow.workspace.repository import Workspace

LOOPBACK = "127.0.0.1"
START_SECONDS = 300
STOP_SECONDS = 10


def listen(chosen: int | None, usual: int, host: str = LOOPBACK) -> socket.socket:
    """On the chosen port, or else the usual one, or else any."""
    for port in [chosen] if chosen else [usual, 0]:
        with suppress(OSError, OverflowError):
            return socket.create_server((host, port))
    raise InputError(f"Cannot listen on port {chosen or usual} of {host}. Choose another, or leave the option out.")


def free_port(chosen: int | None, usual: int) -> int:
    """For a server in another process."""
    with listen(chosen, usual) as probe:
        return int(probe.getsockname()[1])


def is_up(address: str) -> bool:
    import httpx

    try:
        return httpx.get(address, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def check_prefect() -> None:
    from prefect import get_client

    if error := get_client(sync_client=True).api_healthcheck():
        cause = without_credentials(str(error))
        raise FatalError(f"Prefect does not answer ({cause}). Check PREFECT_API_URL, or unset it.")


def check_mlflow(workspace: Workspace, model_name: str) -> None:
    """For the embedded store, this also makes the database."""
    from mlflow.exceptions import MlflowException

    from nudgeflow.tracking.tracker import Tracker

    try:
        Tracker(workspace, model_name)
    except MlflowException as error:
        cause = without_credentials(error.message)
        raise FatalError(f"Cannot use MLflow: {cause} Check MLFLOW_TRACKING_URI, or unset it.") from error


@contextmanager
def prefect_api(workspace: Workspace, scheduling: bool = False) -> Iterator[Callable[[], None]]:
    """Point Prefect, which must not be imported yet, at a server. Gives a function that waits until it is up.

    With `scheduling`, an embedded server also makes the runs of schedules.
    """
    if os.environ.get("PREFECT_API_URL"):
        yield lambda: None
        return
    os.environ["PREFECT_HOME"] = str(workspace.state("prefect"))
    log = workspace.state("prefect") / "server.log"
    with socket.create_server((LOOPBACK, 0)) as listener, log.open("w") as output:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/api"
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(scheduling)],
            pass_fds=[listener.fileno()],
            stdout=output,
            stderr=output,
            start_new_session=True,  # on Ctrl-C it must still record how the run ended
        )
    os.environ["PREFECT_API_URL"] = url
    os.environ["PREFECT_UI_URL"] = f"http://{LOOPBACK}:4200"  # where `nudgeflow ui` will show this run
    os.environ["no_proxy"] = ",".join(filter(None, [getproxies().get("no"), LOOPBACK]))

    def wait() -> None:
        import httpx

        try:
            httpx.get(f"{url}/health", timeout=START_SECONDS).raise_for_status()
        except httpx.HTTPError as error:
            raise FatalError(f"The embedded Prefect server did not start. See {log}.") from error

    try:
        yield wait
    finally:
        server.terminate()
        try:
            server.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()


def _serve(listener: socket.socket, scheduling: bool) -> None:
    die_with_parent()
    for setting in ("UI_ENABLED", "REGISTER_BLOCKS_ON_START", "DATABASE_MIGRATE_ON_START"):
        os.environ[f"PREFECT_SERVER_{setting}"] = "false"
    import asyncio

    async def serve() -> None:
        with long_lived_objects():
            import uvicorn
            from prefect.server.api.server import create_app
            from prefect.server.database import provide_database_interface

            with Workspace.enter().lock("prefect-setup"):  # two runs may start at once
                await provide_database_interface().create_db()
            app = create_app(ephemeral=not scheduling, final=True)
        await uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on")).serve([listener])

    asyncio.run(serve())


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), scheduling=sys.argv[2] == "True")

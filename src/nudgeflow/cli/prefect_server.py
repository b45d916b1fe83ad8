"""A Prefect server for the length of one run, with its database in the workspace.

Prefect can start one itself, but only after its own slow import, and it outlives a killed run.
"""

import gc
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.request import getproxies

from nudgeflow.errors import FatalError
from nudgeflow.system.processes import die_with_parent
from nudgeflow.workspace.repository import Workspace

START_SECONDS = 300
STOP_SECONDS = 10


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
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(scheduling)],
            pass_fds=[listener.fileno()],
            stdout=output,
            stderr=output,
            start_new_session=True,  # on Ctrl-C it must still record how the run ended
        )
    os.environ["PREFECT_API_URL"] = url
    os.environ["PREFECT_UI_URL"] = "http://127.0.0.1:4200"  # where `nudgeflow ui` will show this run
    os.environ["no_proxy"] = ",".join(filter(None, [getproxies().get("no"), "127.0.0.1"]))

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
    gc.disable()  # starting makes many objects and little garbage
    import asyncio

    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface

    async def serve() -> None:
        with Workspace.enter().lock("prefect-setup"):  # two runs may start at once
            await provide_database_interface().create_db()
        app = create_app(ephemeral=not scheduling, final=True)
        gc.freeze()
        gc.enable()
        await uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on")).serve([listener])

    asyncio.run(serve())


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), scheduling=sys.argv[2] == "True")

"""Brings up what a flow needs to run in this process."""

import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nudgeflow.cli.prefect_server import prefect_api
from nudgeflow.errors import FatalError
from nudgeflow.executors import make_executor
from nudgeflow.executors.base import require_servers
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.redaction import without_credentials


@contextmanager
def flow_services(pipeline: Pipeline) -> Iterator[None]:
    """Import the flow inside this block: Prefect reads its address on import."""
    if pipeline.settings.executor.kind == "pool":
        require_servers()  # before an embedded server can pass for the user's
    print("Starting Prefect and MLflow.", file=sys.stderr, flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with prefect_api(pipeline.workspace) as wait_for_server:
        # Three slow starts overlap: the server's, the executor's, and this process's imports.
        make_executor(pipeline.settings.executor.kind).warm_up()
        gc.disable()  # importing makes many objects and little garbage
        from prefect.events.worker import EventsWorker
        from prefect.exceptions import TerminationSignal
        from prefect.logging.handlers import APILogWorker

        from nudgeflow.tracking.tracker import server_is_away

        if not server_is_away(pipeline.workspace):  # training does not wait for it
            check_mlflow(pipeline)
        gc.freeze()
        gc.enable()
        wait_for_server()
        check_prefect()
        try:
            yield
        except TerminationSignal:
            raise KeyboardInterrupt from None
        finally:
            # Prefect reports in the background, and the server is about to stop.
            EventsWorker.drain_all(timeout=10)
            APILogWorker.drain_all(timeout=10)


def check_prefect() -> None:
    from prefect import get_client

    if error := get_client(sync_client=True).api_healthcheck():
        cause = without_credentials(str(error))
        raise FatalError(f"Prefect does not answer ({cause}). Check PREFECT_API_URL, or unset it.")


def check_mlflow(pipeline: Pipeline) -> None:
    """For the embedded store, this also makes the database."""
    from mlflow.exceptions import MlflowException

    from nudgeflow.tracking.tracker import Tracker

    try:
        Tracker(pipeline.workspace, pipeline.settings.tracking.model_name)
    except MlflowException as error:
        cause = without_credentials(error.message)
        raise FatalError(f"Cannot use MLflow: {cause} Check MLFLOW_TRACKING_URI, or unset it.") from error

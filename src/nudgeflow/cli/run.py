"""`nudgeflow run`."""

import argparse
import gc
import json
import signal
import sys
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

from nudgeflow.errors import FatalError, InputError

if TYPE_CHECKING:
    from nudgeflow.stages.pipeline import Pipeline


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("run", help="retrain, evaluate, and promote the model if it is better")
    add_set_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    parser.set_defaults(handler=_run)


def add_set_option(parser: Any) -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        metavar="KEY=YAML",
        action="append",
        default=[],
        help="override params.yaml this once, as in data.train=mine or rl.phases.-1.steps=50",
    )


def _run(arguments: argparse.Namespace) -> None:
    from nudgeflow.cli.tables import print_summary
    from nudgeflow.datasets import provide_datasets
    from nudgeflow.stages.dvcfile import sync_dvc_file
    from nudgeflow.stages.pipeline import Pipeline
    from nudgeflow.stages.summary import cached_outcome, summarise_run

    with redirect_stdout(sys.stderr):
        pipeline = Pipeline.load(arguments.overrides)
        provide_datasets(pipeline.workspace, pipeline.settings)
        pipeline.check_sources()
        with suppress(InputError):  # params.yaml may be valid only together with --set
            sync_dvc_file(pipeline.workspace)
        if all(pipeline.find(stage) for stage in pipeline.stages):
            summary = summarise_run(pipeline, [cached_outcome(stage.name) for stage in pipeline.stages], None)
        else:
            summary = _run_flow(pipeline, arguments.overrides)
    if arguments.json:
        print(json.dumps(summary))
    else:
        print_summary(summary)


def _run_flow(pipeline: "Pipeline", overrides: list[str]) -> dict[str, Any]:
    from nudgeflow.tasks.executors import make_executor
    from nudgeflow.tasks.prefect_server import prefect_api

    print("Starting Prefect and MLflow.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Three slow starts overlap: the executor's, the server's, and this process's imports.
    make_executor(pipeline.settings.executor).warm_up()
    with prefect_api(pipeline.workspace) as wait_for_server:
        gc.disable()  # importing makes many objects and little garbage
        from prefect import get_client
        from prefect.events.worker import EventsWorker
        from prefect.exceptions import TerminationSignal
        from prefect.logging.handlers import APILogWorker

        from nudgeflow.flows.retrain import retrain

        _check_mlflow(pipeline)
        gc.freeze()
        gc.enable()
        wait_for_server()
        if error := get_client(sync_client=True).api_healthcheck():
            raise FatalError(f"Prefect does not answer ({error}). Check PREFECT_API_URL, or unset it.")
        try:
            return retrain(overrides)
        except TerminationSignal:
            raise KeyboardInterrupt from None
        finally:
            # Prefect reports in the background, and the server is about to stop.
            EventsWorker.drain_all(timeout=10)
            APILogWorker.drain_all(timeout=10)


def _check_mlflow(pipeline: "Pipeline") -> None:
    """For the embedded store, this also makes the database."""
    from mlflow.exceptions import MlflowException

    from nudgeflow.tracking.runs import Tracker
    from nudgeflow.workspace import without_credentials

    try:
        Tracker(pipeline.workspace, pipeline.settings.tracking.model_name)
    except MlflowException as error:
        cause = without_credentials(error.message)
        raise FatalError(f"Cannot use MLflow: {cause} Check MLFLOW_TRACKING_URI, or unset it.") from error

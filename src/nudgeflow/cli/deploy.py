"""`nudgeflow deploy`."""

import argparse
import os

from nudgeflow.cli.prefect_server import prefect_api
from nudgeflow.cli.services import check_prefect
from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors.base import require_servers
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.redaction import holds_secret, without_credentials
from nudgeflow.system.commands import exit_on_sigterm
from nudgeflow.workspace.datasets import provide_datasets
from nudgeflow.workspace.revision import resolve_revision


def deploy(arguments: argparse.Namespace) -> None:
    exit_on_sigterm()
    pipeline = Pipeline.load(arguments.overrides)
    _check_arguments(pipeline, arguments)
    with prefect_api(pipeline.workspace, scheduling=True) as wait_for_server:
        from nudgeflow.cli import deployments  # only now, as Prefect reads its address on import

        schedule = None if arguments.cron is None else deployments.cron_schedule(arguments.cron, arguments.timezone)
        _check_data(pipeline)
        wait_for_server()
        check_prefect()
        workers = deployments.deploy_pools(pipeline) if pipeline.settings.executor.kind == "pool" else []
        name = deployments.deploy_schedule(pipeline, arguments.overrides, schedule)
        print(
            f"Deployed {name}, " + (f"to run at '{schedule.cron}' {schedule.timezone}." if schedule else "unscheduled.")
        )
        if not arguments.serve:
            pool = deployments.schedule_pool(pipeline.settings)
            workers.append(f"prefect worker start --pool {pool}    # on this machine")
        if workers:
            print("Keep these workers running:", *workers, sep="\n  ")
        address = without_credentials(os.environ["PREFECT_API_URL"])
        print(f"To run it now: PREFECT_API_URL={address} prefect deployment run {name}", flush=True)
        if arguments.serve:
            deployments.serve_schedule(pipeline.settings)


def _check_arguments(pipeline: Pipeline, arguments: argparse.Namespace) -> None:
    for override in arguments.overrides:
        if holds_secret(override):
            key = override.partition("=")[0]
            raise InputError(f"--set {key} holds a password or token, which Prefect would store. Leave that out.")
    if pipeline.settings.executor.kind == "pool":
        require_servers()
    if not arguments.serve and not os.environ.get("PREFECT_API_URL"):
        raise InputError("Nothing would run the schedule. Add --serve to run it here, or set PREFECT_API_URL.")


def _check_data(pipeline: Pipeline) -> None:
    """Fail now, not in the night."""
    pipeline.check_sources()
    if not (revision := pipeline.settings.schedule.revision):
        provide_datasets(pipeline.workspace, pipeline.settings)
        return
    try:
        resolve_revision(pipeline.workspace, revision)
    except ConnectionError as error:
        raise FatalError(str(error)) from error

"""`nudgeflow deploy`. What needs Prefect is in deployments.py, which is imported once Prefect has its address."""

import os
from collections.abc import Sequence

from nudgeflow.cli.options import Overrides
from nudgeflow.cli.servers import check_prefect, prefect_api
from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors.base import require_servers
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.redaction import holds_secret, without_credentials
from nudgeflow.system.commands import exit_on_sigterm
from nudgeflow.workspace.revision import resolve_revision


def deploy(*, cron: str | None = None, timezone: str = "UTC", serve: bool = False, overrides: Overrides = ()) -> None:
    """Create the work pools, and retrain on a schedule.

    For example:
      nudgeflow deploy --cron '0 2 * * *' --serve    # nightly, on this machine
      nudgeflow deploy --cron '0 2 * * 1' --timezone Europe/Paris --set schedule.revision=origin/main
      nudgeflow deploy                               # with no schedule

    Args:
        cron: When to run. It replaces the earlier schedule. Without it, there is none.
        timezone: The schedule's time zone.
        serve: Stay, and run the schedule here until Ctrl-C.
    """
    exit_on_sigterm()
    pipeline = Pipeline.load(overrides)
    _check_arguments(pipeline, overrides, serve)
    with prefect_api(pipeline.workspace, scheduling=True) as wait_for_server:
        from nudgeflow.cli import deployments, schedule_worker

        schedule = None if cron is None else deployments.cron_schedule(cron, timezone)
        _check_data(pipeline)
        wait_for_server()
        check_prefect()
        workers = deployments.deploy_pools(pipeline) if pipeline.settings.executor.kind == "pool" else []
        name = deployments.deploy_schedule(pipeline, list(overrides), schedule)
        when = f"to run at '{schedule.cron}' {schedule.timezone}" if schedule else "unscheduled"
        print(f"Deployed {name}, {when}.")
        pool = deployments.schedule_pool(pipeline.settings)
        if not serve:
            workers.append(f"prefect worker start --pool {pool}    # on this machine")
        if workers:
            print("Keep these workers running:", *workers, sep="\n  ")
        address = without_credentials(os.environ["PREFECT_API_URL"])
        print(f"To run it now: PREFECT_API_URL={address} prefect deployment run {name}", flush=True)
        if serve:
            schedule_worker.work_until_stopped(pool, pipeline.settings.executor.grace_seconds)


def _check_arguments(pipeline: Pipeline, overrides: Sequence[str], serve: bool) -> None:
    for override in overrides:
        if holds_secret(override):
            key = override.partition("=")[0]
            raise InputError(f"--set {key} holds a password or token, which Prefect would store. Leave that out.")
    if pipeline.settings.executor.kind == "pool":
        require_servers()
    if not serve and not os.environ.get("PREFECT_API_URL"):
        raise InputError("Nothing would run the schedule. Add --serve to run it here, or set PREFECT_API_URL.")


def _check_data(pipeline: Pipeline) -> None:
    """Report a missing dataset now, not at the first scheduled run."""
    pipeline.check_sources()
    if not (revision := pipeline.settings.schedule.revision):
        pipeline.provide_datasets()
        return
    try:
        resolve_revision(pipeline.workspace, revision)
    except ConnectionError as error:
        raise FatalError(str(error)) from error

"""`nudgeflow deploy`."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from nudgeflow.cli.run import add_set_option
from nudgeflow.system.errors import FatalError, InputError
from nudgeflow.system.redaction import holds_secret, without_credentials

if TYPE_CHECKING:
    from nudgeflow.pipeline.pipeline import Pipeline

EXAMPLES = """examples:
  nudgeflow deploy --cron '0 2 * * *' --serve    # every night at 02:00 UTC, on this machine
  nudgeflow deploy --cron '0 2 * * 1' --timezone Europe/Paris --set schedule.revision=origin/main
  nudgeflow deploy                               # the pools and the deployment, with no schedule"""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("deploy", help="create the work pools, and retrain on a schedule", epilog=EXAMPLES)
    parser.add_argument("--cron", help="when to run. It replaces the schedule before; without it, there is none")
    parser.add_argument("--timezone", default="UTC", help="the schedule's time zone (default: UTC)")
    parser.add_argument("--serve", action="store_true", help="stay, and run the schedule here until Ctrl-C")
    add_set_option(parser)
    parser.set_defaults(handler=_deploy)


def _deploy(arguments: argparse.Namespace) -> None:
    from nudgeflow.pipeline.pipeline import Pipeline
    from nudgeflow.tasks.prefect_server import prefect_api

    pipeline = Pipeline.load(arguments.overrides)
    _check_arguments(pipeline, arguments)
    with prefect_api(pipeline.workspace, scheduling=True) as wait_for_server:
        from nudgeflow.flows.deployments import cron_schedule, deploy_schedule, schedule_pool, serve_schedule
        from nudgeflow.tasks.services import check_prefect

        schedule = None if arguments.cron is None else cron_schedule(arguments.cron, arguments.timezone)
        _check_data(pipeline)
        wait_for_server()
        check_prefect()
        workers = _deploy_stages(pipeline) if pipeline.settings.executor.kind == "pool" else []
        name = deploy_schedule(pipeline, arguments.overrides, schedule)
        print(
            f"Deployed {name}, " + (f"to run at '{schedule.cron}' {schedule.timezone}." if schedule else "unscheduled.")
        )
        if not arguments.serve:
            workers.append(f"prefect worker start --pool {schedule_pool(pipeline.settings)}    # on this machine")
        if workers:
            print("Keep these workers running:", *workers, sep="\n  ")
        print(f"To run it now: {_address()} prefect deployment run {name}", flush=True)
        if arguments.serve:
            print("Serving. Ctrl-C stops it.", flush=True)
            serve_schedule(pipeline.settings)


def _check_arguments(pipeline: "Pipeline", arguments: argparse.Namespace) -> None:
    from nudgeflow.tasks.services import require_servers

    for override in arguments.overrides:
        if holds_secret(override):
            key = override.partition("=")[0]
            raise InputError(f"--set {key} holds a password or token, which Prefect would store. Leave that out.")
    if pipeline.settings.executor.kind == "pool":
        require_servers()
    if not arguments.serve and not os.environ.get("PREFECT_API_URL"):
        raise InputError("Nothing would run the schedule. Add --serve to run it here, or set PREFECT_API_URL.")


def _check_data(pipeline: "Pipeline") -> None:
    """Fail now, not in the night."""
    from nudgeflow.workspace.datasets import provide_datasets
    from nudgeflow.workspace.revision import resolve_revision

    pipeline.check_sources()
    if not (revision := pipeline.settings.schedule.revision):
        provide_datasets(pipeline.workspace, pipeline.settings)
        return
    try:
        resolve_revision(pipeline.workspace, revision)
    except ConnectionError as error:
        raise FatalError(str(error)) from error


def _deploy_stages(pipeline: "Pipeline") -> list[str]:
    """Returns the commands that start the pools' workers."""
    from nudgeflow.executors.pool.job_templates import job_variables
    from nudgeflow.executors.pool.pools import stage_pools, worker_command
    from nudgeflow.executors.pool.storage import check_storage
    from nudgeflow.flows.deployments import deploy_stages

    settings = pipeline.settings
    for stage in pipeline.stages:
        job_variables(settings, stage.name)
    check_storage(settings)
    deploy_stages(settings)
    return [worker_command(settings, pool) for pool in stage_pools(settings)]


def _address() -> str:
    return f"PREFECT_API_URL={without_credentials(os.environ['PREFECT_API_URL'])}"

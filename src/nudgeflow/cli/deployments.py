"""Tells a Prefect server about the flows, and runs the schedule on one machine."""

import shlex
import sys
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound

from nudgeflow.cli.schedule_worker import work_until_stopped
from nudgeflow.cli.trigger import provide_trigger
from nudgeflow.cli.waiting_runs import settle_waiting_runs
from nudgeflow.config.executor import GRACE_SECONDS
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.executors.pool.job_templates import ENTRY, job_variables
from nudgeflow.executors.pool.pools import REGISTRY_LIMIT, provide_pool, stage_pools, worker_command
from nudgeflow.executors.pool.storage import check_storage
from nudgeflow.flows.scheduled import scheduled_retrain
from nudgeflow.flows.stage import stage
from nudgeflow.pipeline.pipeline import Pipeline

RECORDING_SECONDS = 15  # after a stage's grace, for the flow to record how it ended
STOP_SECONDS = GRACE_SECONDS + RECORDING_SECONDS


def cron_schedule(cron: str, timezone: str) -> CronSchedule:
    try:
        CronSchedule(cron="0 2 * * *", timezone=timezone)
    except ValueError:
        raise InputError(f"--timezone {timezone!r} is unknown. Write an IANA name, such as Europe/Paris.") from None
    try:
        return CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        fields = "minute, hour, day, month and weekday"
        raise InputError(f"--cron {cron!r} is not valid. Give {fields} in quotes, as in '0 2 * * *'.") from None


def schedule_pool(settings: Settings) -> str:
    """Its workers must have the workspace, so it is not shared between models."""
    return f"{settings.tracking.model_name}-schedule"


def deploy_pools(pipeline: Pipeline) -> list[str]:
    """Checks what the stages need there first. Returns the commands that start the pools' workers."""
    settings = pipeline.settings
    for each in pipeline.stages:
        job_variables(settings, each.name)
    check_storage(settings)
    deploy_stages(settings)
    return [worker_command(settings, pool) for pool in stage_pools(settings)]


def deploy_stages(settings: Settings) -> None:
    with get_client(sync_client=True) as client:
        client.upsert_global_concurrency_limit_by_name(REGISTRY_LIMIT, 1)
        for pool in stage_pools(settings):
            provide_pool(client, pool, settings.executor.pool.type)
            _deploy(client, stage, pool, work_pool_name=pool)


def deploy_schedule(pipeline: Pipeline, overrides: list[str], schedule: CronSchedule | None) -> str:
    """Returns the deployment's name. Any schedule that it had is replaced, with its overdue runs."""
    name, pool = pipeline.settings.tracking.model_name, schedule_pool(pipeline.settings)
    with get_client(sync_client=True) as client:
        provide_pool(client, pool, "process")
        parameters, before = {"workspace": str(pipeline.workspace.root), "overrides": overrides}, {}
        with suppress(ObjectNotFound):
            before = client.read_deployment_by_name(f"{scheduled_retrain.name}/{name}").parameters
        deployment = _deploy(
            client,
            scheduled_retrain,
            name,
            work_pool_name=pool,
            schedules=[DeploymentScheduleCreate(schedule=schedule)] if schedule else [],
            parameters=parameters,
            job_variables={"command": shlex.join([sys.executable, *ENTRY])},
        )
        if cancelled := settle_waiting_runs(client, deployment, schedule, before, parameters):
            print(f"Cancelled {cancelled} overdue run{'s' * (cancelled > 1)} of the earlier schedule.", file=sys.stderr)
        provide_trigger(name, deployment)
        if client.read_deployment(deployment).paused:
            print("The deployment is paused, and stays so. Resume it in Prefect's UI.", file=sys.stderr)
    return f"{scheduled_retrain.name}/{name}"


def serve_schedule(settings: Settings) -> None:
    """Be the schedule's worker, until SIGINT or SIGTERM."""
    work_until_stopped(schedule_pool(settings), settings.executor.grace_seconds + RECORDING_SECONDS)


def _deploy(client: SyncPrefectClient, flow: Flow[..., Any], name: str, **options: Any) -> UUID:
    with suppress(ObjectNotFound):  # Prefect would reset what an operator has set there
        before = client.read_deployment_by_name(f"{flow.name}/{name}")
        limit = before.global_concurrency_limit
        options["job_variables"] = before.job_variables | options.get("job_variables", {})
        options |= {"tags": before.tags, "concurrency_limit": limit and limit.limit}
        options |= {"concurrency_options": before.concurrency_options}
        if before.work_pool_name == options["work_pool_name"]:
            options["work_queue_name"] = before.work_queue_name
    return client.create_deployment(
        client.create_flow(flow),
        name,
        description=flow.description,
        entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        **options,
    )

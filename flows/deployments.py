"""Tells a Prefect server about the flows, and runs the schedule on one machine."""

import asyncio
import shlex
import signal
import sys
from contextlib import suppress
from typing import Any

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.workers.process import ProcessWorker

from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.flows.scheduled import scheduled_retrain
from nudgeflow.flows.stage import stage
from nudgeflow.stages.pipeline import Pipeline
from nudgeflow.tasks.pool.job_templates import ENTRY
from nudgeflow.tasks.pool.pools import REGISTRY_LIMIT, provide_pool, stage_pools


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


def deploy_stages(settings: Settings) -> None:
    with get_client(sync_client=True) as client:
        client.upsert_global_concurrency_limit_by_name(REGISTRY_LIMIT, 1)
        for pool in stage_pools(settings):
            provide_pool(client, pool, settings.executor.pool.type)
            _deploy(client, stage, pool, work_pool_name=pool)


def deploy_schedule(pipeline: Pipeline, overrides: list[str], schedule: CronSchedule | None) -> str:
    """Returns the deployment's name. Any schedule that it had is replaced."""
    name, pool = pipeline.settings.tracking.model_name, schedule_pool(pipeline.settings)
    with get_client(sync_client=True) as client:
        provide_pool(client, pool, "process")
        _deploy(
            client,
            scheduled_retrain,
            name,
            work_pool_name=pool,
            schedules=[DeploymentScheduleCreate(schedule=schedule)] if schedule else [],
            parameters={"workspace": str(pipeline.workspace.root), "overrides": overrides},
            job_variables={"command": shlex.join([sys.executable, *ENTRY])},
        )
    return f"{scheduled_retrain.name}/{name}"


def serve_schedule(settings: Settings) -> None:
    """Be the schedule's worker, until SIGINT or SIGTERM."""

    async def work() -> None:
        working = asyncio.create_task(ProcessWorker(schedule_pool(settings)).start(printer=lambda *_: None))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, working.cancel)
        with suppress(asyncio.CancelledError):
            await working

    asyncio.run(work())


def _deploy(client: SyncPrefectClient, flow: Flow[..., Any], name: str, **options: Any) -> None:
    client.create_deployment(
        client.create_flow(flow),
        name,
        description=flow.description,
        entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        **options,
    )

"""Creates and updates what a Prefect server holds for us: pools, deployments, the schedule and its trigger."""

import asyncio
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import RunDeployment
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled

from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.executors.pool.job_templates import ENTRY, job_variables
from nudgeflow.executors.pool.pools import REGISTRY_LIMIT, provide_pool, stage_pools, worker_command
from nudgeflow.executors.pool.storage import check_storage
from nudgeflow.flows.scheduled import scheduled_retrain
from nudgeflow.flows.stage import stage
from nudgeflow.pipeline.pipeline import Pipeline

NEW_DATA = "nudgeflow.new-data"
EDITABLE = AutomationCore.model_fields.keys() - {"owner_resource"}  # the server refuses any other field

Parameters = dict[str, Any]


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
    with get_client(sync_client=True) as client:
        client.upsert_global_concurrency_limit_by_name(REGISTRY_LIMIT, 1)
        for pool in stage_pools(settings):
            provide_pool(client, pool, settings.executor.pool.type)
            _deploy(client, stage, pool, work_pool_name=pool)
    return [worker_command(settings, pool) for pool in stage_pools(settings)]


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
        if cancelled := _update_waiting_runs(client, deployment, schedule, before, parameters):
            print(f"Cancelled {cancelled} overdue run{'s' * (cancelled > 1)} of the earlier schedule.", file=sys.stderr)
        _provide_trigger(client, name, deployment)
        if client.read_deployment(deployment).paused:
            print("The deployment is paused, and stays so. Resume it in Prefect's UI.", file=sys.stderr)
    return f"{scheduled_retrain.name}/{name}"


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


def _provide_trigger(client: SyncPrefectClient, model: str, deployment: UUID) -> None:
    """The automation that starts a run on new data. An existing one keeps an operator's edits."""
    name = f"{NEW_DATA}.{model}"
    # It waits for a run that is under way, which has fetched its data already.
    run = RunDeployment(source="selected", deployment_id=deployment, parameters={"wait": True}, job_variables=None)
    if not (found := client.read_automations_by_name(name)):
        trigger = EventTrigger(expect={NEW_DATA}, match={"prefect.resource.id": f"nudgeflow.{model}"})
        client.create_automation(AutomationCore(name=name, trigger=trigger, actions=[run]))
    for automation in found:
        for action in automation.actions:
            if isinstance(action, RunDeployment):
                action.deployment_id = deployment
        client.update_automation(automation.id, AutomationCore(**automation.model_dump(include=EDITABLE)))


def _update_waiting_runs(
    client: SyncPrefectClient, deployment: UUID, schedule: CronSchedule | None, before: Parameters, now: Parameters
) -> int:
    """Cancel the overdue runs of an earlier schedule, and return how many. Prefect removes only those not yet due.

    A run that this very deployment would have made stays, so a restart makes up for a night that was missed.
    One that a person or new data asked for stays too, and takes the new parameters unless it was given its own.
    """
    cancelled = 0
    for run in list(_waiting_runs(client, deployment)):
        with suppress(ObjectNotFound):
            if not run.auto_scheduled or run.run_count:
                inherited = {name: now[name] for name in now if run.parameters.get(name) == before.get(name)}
                if run.parameters | inherited != run.parameters:
                    client.update_flow_run(run.id, parameters=run.parameters | inherited)
            elif run.parameters | now != run.parameters or not _is_on_schedule(schedule, run):
                client.set_flow_run_state(run.id, Cancelled(message="`nudgeflow deploy` replaced its schedule."))
                cancelled += 1
    return cancelled


def _waiting_runs(client: SyncPrefectClient, deployment: UUID) -> Iterator[FlowRun]:
    scheduled = {"deployment_id": {"any_": [deployment]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
    seen = 0
    while page := client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(scheduled), offset=seen):
        seen += len(page)
        yield from page


def _is_on_schedule(schedule: CronSchedule | None, run: FlowRun) -> bool:
    from prefect.server.schemas.schedules import CronSchedule as Calendar  # the client's cannot list its times

    if schedule is None:
        return False
    times = asyncio.run(Calendar(**schedule.model_dump()).get_dates(1, start=run.expected_start_time))
    return times == [run.expected_start_time]

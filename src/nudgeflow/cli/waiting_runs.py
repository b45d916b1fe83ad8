"""Deals with the runs that wait from before a `deploy`, each of which holds the parameters of its own time."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled

Parameters = dict[str, Any]


def settle_waiting_runs(
    client: SyncPrefectClient, deployment: UUID, schedule: CronSchedule | None, before: Parameters, now: Parameters
) -> int:
    """Returns how many it cancelled. Prefect itself removes only the runs that are not due yet.

    A run that this very deployment would have made stays, so a restart makes up for a night that was missed.
    One that a person or new data asked for stays too, and takes the new parameters unless it was given its own.
    """
    cancelled = 0
    for run in list(_waiting(client, deployment)):
        with suppress(ObjectNotFound):
            if not run.auto_scheduled or run.run_count:
                inherited = {name: now[name] for name in now if run.parameters.get(name) == before.get(name)}
                if run.parameters | inherited != run.parameters:
                    client.update_flow_run(run.id, parameters=run.parameters | inherited)
            elif run.parameters | now != run.parameters or not _is_on(schedule, run):
                client.set_flow_run_state(run.id, Cancelled(message="`nudgeflow deploy` replaced its schedule."))
                cancelled += 1
    return cancelled


def _waiting(client: SyncPrefectClient, deployment: UUID) -> Iterator[FlowRun]:
    scheduled = {"deployment_id": {"any_": [deployment]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
    seen = 0
    while page := client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(scheduled), offset=seen):
        seen += len(page)
        yield from page


def _is_on(schedule: CronSchedule | None, run: FlowRun) -> bool:
    from prefect.server.schemas.schedules import CronSchedule as Calendar  # the client's cannot list its times

    if schedule is None:
        return False
    times = asyncio.run(Calendar(**schedule.model_dump()).get_dates(1, start=run.expected_start_time))
    return times == [run.expected_start_time]

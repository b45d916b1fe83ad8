"""fetch the datasets' revision → retrain"""

import os
import sys
from contextlib import chdir
from typing import Any

from filelock import Timeout
from prefect import State, flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import FlowRun
from prefect.states import Cancelled, Completed

from nudgeflow.flows.retrain import retrain
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.system.errors import InputError
from nudgeflow.system.redaction import redact
from nudgeflow.tracking.notify import notify_failure, notifying_failure
from nudgeflow.workspace.datasets import provide_datasets
from nudgeflow.workspace.revision import DataUnavailableError, resolve_revision


def _print_ending(flow: Any, flow_run: FlowRun, state: State) -> None:
    print(f"{flow_run.name}: {state.name}. {redact(state.message or '')}", file=sys.stderr, flush=True)


def _tell_of_crash(flow: Any, flow_run: FlowRun, state: State) -> None:
    with chdir(flow_run.parameters["workspace"]):
        notify_failure(flow_run.parameters["overrides"], f"The run {flow_run.name} crashed. {state.message}")


@flow(
    name="scheduled-retrain",
    persist_result=False,
    on_completion=[_print_ending],
    on_failure=[_print_ending],
    on_crashed=[_print_ending, _tell_of_crash],
)
def scheduled_retrain(workspace: str, overrides: list[str]) -> State:
    """Retrain on the datasets that `schedule.revision` has now, if anything has changed."""
    with notifying_failure(overrides):
        os.chdir(workspace)
        pipeline = Pipeline.load(overrides)
        try:
            # Not a Prefect concurrency limit, whose slot can stay taken after the server and the run die together.
            turn = pipeline.workspace.lock(f"schedule-{pipeline.settings.tracking.model_name}").acquire(timeout=0)
        except Timeout:
            return Cancelled(name="Skipped", message="The run before this one is still going.")
        with turn:
            summary = retrain(_with_datasets_fetched(pipeline, overrides))
    version = summary["model"]["version"]
    if summary["stages"][-1]["status"] == "cached":
        return Completed(name="Unchanged", message=f"Nothing has changed since version {version}.")
    return Completed(message=f"Version {version}. {summary['gate']['reason']}")


def _with_datasets_fetched(pipeline: Pipeline, overrides: list[str]) -> list[str]:
    executor, schedule = pipeline.settings.executor, pipeline.settings.schedule
    if schedule.commit or not schedule.revision:
        return overrides
    delays = executor.retry_delays
    return fetch.with_options(retries=executor.retries, retry_delay_seconds=delays)(schedule.revision, overrides)


def _may_mend(task: Any, run: Any, state: Any) -> bool:
    return isinstance(state.data, DataUnavailableError) or not isinstance(state.data, InputError)


@task(cache_policy=NO_CACHE, retry_condition_fn=_may_mend)
def fetch(revision: str, overrides: list[str]) -> list[str]:
    """Returns the overrides that make a run read what was fetched."""
    commit = resolve_revision(Pipeline.load(overrides).workspace, revision)
    get_run_logger().info("%s is at %s.", revision, commit)
    overrides = [*overrides, f"schedule.commit='{commit}'"]
    pipeline = Pipeline.load(overrides)
    provide_datasets(pipeline.workspace, pipeline.settings)
    return overrides

"""fetch the datasets' revision → collect the recorded traffic → retrain"""

import sys
from contextlib import chdir, closing
from typing import Any

from filelock import Timeout
from prefect import State, flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import FlowRun
from prefect.states import Cancelled, Completed

from nudgeflow.errors import InputError
from nudgeflow.executors.pool.storage import prune_storage
from nudgeflow.feedback.dataset import TrafficDataset, dataset_name
from nudgeflow.feedback.log import TrafficLog, log_path
from nudgeflow.flows.retrain import retrain
from nudgeflow.pipeline.garbage import collect_garbage, expire_weights
from nudgeflow.pipeline.overrides import params_if_readable, resolve_run
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.redaction import redact
from nudgeflow.report.formats import verdicts
from nudgeflow.tracking.notify import report_failure
from nudgeflow.workspace.datasets import local_names
from nudgeflow.workspace.revision import DataUnavailableError, fetch_dataset, resolve_revision


def _print_ending(flow: Any, flow_run: FlowRun, state: State) -> None:
    print(f"{flow_run.name}: {state.name}. {redact(state.message or '')}", file=sys.stderr, flush=True)


def _report_crash(flow: Any, flow_run: FlowRun, state: State) -> None:
    with chdir(flow_run.parameters["workspace"]):
        params = params_if_readable(flow_run.parameters["overrides"])
    report_failure(params, f"The run {flow_run.name} crashed. {state.message}")


def _apply_retention(overrides: list[str]) -> None:
    """A failure here does not fail the run, and the next run tries again."""
    try:
        pipeline = Pipeline.load(overrides)
        collect_garbage(pipeline, dry_run=False)
        prune_storage(pipeline.workspace, pipeline.settings)
        expire_weights(pipeline, dry_run=False)
    except Exception as error:
        get_run_logger().warning(redact(f"Old weights were not removed ({error}). Try `nudgeflow gc`."))


@flow(
    name="scheduled-retrain",
    persist_result=False,
    on_completion=[_print_ending],
    on_failure=[_print_ending],
    on_crashed=[_print_ending, _report_crash],
)
def scheduled_retrain(workspace: str, overrides: list[str], wait: bool = False) -> State:
    """Retrain on the datasets that `schedule.revision` has now, if anything has changed.

    While the run before is still going, this one is skipped, or with `wait` follows it.
    """
    with resolve_run(overrides, workspace) as pipeline:
        try:
            # Not a Prefect concurrency limit, whose slot can stay taken after the server and the run die together.
            lock = pipeline.workspace.lock(f"schedule-{pipeline.settings.tracking.model_name}")
            held = lock.acquire(timeout=-1 if wait else 0)
        except Timeout:
            return Cancelled(name="Skipped", message="The run before this one is still going.")
        with held:
            commit = _fetch_revision(pipeline)
            overrides = [*overrides, f"schedule.commit='{commit}'"] if commit else overrides
            if log_path(pipeline.workspace, pipeline.settings.tracking.model_name).exists():
                collect_task(pipeline)
            summary = retrain(overrides)
            if pipeline.settings.retention:
                _apply_retention(overrides)
    version = summary["model"]["version"]
    if summary["stages"][-1]["status"] == "cached":
        return Completed(name="Unchanged", message=f"Nothing has changed since version {version}.")
    return Completed(message=" ".join(verdicts(summary)))


def _fetch_revision(pipeline: Pipeline) -> str | None:
    """The commit that `schedule.revision` names now. None if there is no revision, or the settings fix a commit."""
    executor, schedule = pipeline.settings.executor, pipeline.settings.schedule
    if schedule.commit or not schedule.revision:
        return None
    configured = fetch_task.with_options(retries=executor.retries, retry_delay_seconds=executor.retry_delays)
    return configured(pipeline, schedule.revision)


def _is_retryable(task: Any, run: Any, state: Any) -> bool:
    return isinstance(state.data, DataUnavailableError) or not isinstance(state.data, InputError)


@task(name="fetch", cache_policy=NO_CACHE, retry_condition_fn=_is_retryable)
def fetch_task(pipeline: Pipeline, revision: str) -> str:
    commit = resolve_revision(pipeline.workspace, revision)
    get_run_logger().info("%s is at %s.", revision, commit)
    for name in local_names(pipeline.settings):
        fetch_dataset(pipeline.workspace, commit, name)
    return commit


@task(name="collect", cache_policy=NO_CACHE)
def collect_task(pipeline: Pipeline) -> None:
    workspace, settings = pipeline.workspace, pipeline.settings
    with closing(TrafficLog(workspace, settings.tracking.model_name)) as log:
        if settings.feedback.dataset or log.days():
            dataset = TrafficDataset(workspace, settings, log, dataset_name(workspace, settings))
            get_run_logger().info(dataset.collect().describe())
            dataset.use_in_runs()

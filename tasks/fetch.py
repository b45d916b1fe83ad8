"""The Prefect task that brings the datasets of a git revision, retrying what may mend."""

from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from nudgeflow.errors import InputError
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.workspace.datasets import local_names
from nudgeflow.workspace.revision import DataUnavailableError, fetch_dataset, resolve_revision


def fetch_scheduled_revision(pipeline: Pipeline) -> str | None:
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

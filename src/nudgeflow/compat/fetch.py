"""The fetch task that takes `--set` values, and returns those that make a run read what it fetched."""

from prefect import task

from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.tasks.fetch import fetch_task


@task(cache_policy=fetch_task.cache_policy, retry_condition_fn=fetch_task.retry_condition_fn)
def fetch(revision: str, overrides: list[str]) -> list[str]:
    return [*overrides, f"schedule.commit='{fetch_task.fn(Pipeline.load(overrides), revision)}'"]

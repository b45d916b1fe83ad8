"""fetch the datasets' revision → retrain"""

import sys
from contextlib import chdir
from typing import Any

from filelock import Timeout
from prefect import State, flow, get_run_logger
from prefect.client.schemas import FlowRun
from prefect.states import Cancelled, Completed

from nudgeflow.executors.pool.storage import prune_storage
from nudgeflow.flows.retrain import retrain
from nudgeflow.pipeline.garbage import collect_garbage, expire_weights
from nudgeflow.pipeline.overrides import params_if_readable, resolve_run
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.redaction import redact
from nudgeflow.report.formats import verdicts
from nudgeflow.tasks.fetch import fetch_scheduled_revision
from nudgeflow.tracking.notify import report_failure


def _print_ending(flow: Any, flow_run: FlowRun, state: State) -> None:
    print(f"{flow_run.name}: {state.name}. {redact(state.message or '')}", file=sys.stderr, flush=True)


def _tell_of_crash(flow: Any, flow_run: FlowRun, state: State) -> None:
    with chdir(flow_run.parameters["workspace"]):
        params = params_if_readable(flow_run.parameters["overrides"])
    report_failure(params, f"The run {flow_run.name} crashed. {state.message}")


def _apply_retention(overrides: list[str]) -> None:
    """The version stands whatever goes wrong here, and the next run tries again."""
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
    on_crashed=[_print_ending, _tell_of_crash],
)
def scheduled_retrain(workspace: str, overrides: list[str], wait: bool = False) -> State:
    """Retrain on the datasets that `schedule.revision` has now, if anything has changed.

    While the run before is still going, this one is skipped, or with `wait` follows it.
    """
    with resolve_run(overrides, workspace) as pipeline:
        try:
            # Not a Prefect concurrency limit, whose slot can stay taken after the server and the run die together.
            lock = pipeline.workspace.lock(f"schedule-{pipeline.settings.tracking.model_name}")
            turn = lock.acquire(timeout=-1 if wait else 0)
        except Timeout:
            return Cancelled(name="Skipped", message="The run before this one is still going.")
        with turn:
            commit = fetch_scheduled_revision(pipeline)
            overrides = [*overrides, f"schedule.commit='{commit}'"] if commit else overrides
            summary = retrain(overrides)
            if pipeline.settings.retention:
                _apply_retention(overrides)
    version = summary["model"]["version"]
    if summary["stages"][-1]["status"] == "cached":
        return Completed(name="Unchanged", message=f"Nothing has changed since version {version}.")
    return Completed(message=" ".join(verdicts(summary)))

"""The Prefect task that brings one stage up to date, retrying what may mend."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.utilities.annotations import quote

from nudgeflow.errors import FatalError, InputError
from nudgeflow.stages.graph import Stage
from nudgeflow.stages.pipeline import Pipeline
from nudgeflow.stages.request import LASTING_ERRORS, Reply, Request, reply_path
from nudgeflow.stages.summary import Outcome, cached_outcome
from nudgeflow.tasks.executors import Attempt, make_executor
from nudgeflow.tasks.supervisor import supervise
from nudgeflow.tracking.pipeline_run import PipelineRun


class AttemptError(Exception):
    """The stage's process failed or was killed, for a reason that may pass."""


def run_stage(pipeline: Pipeline, stage: Stage, run: PipelineRun) -> Outcome:
    executor = pipeline.settings.executor
    configured = stage_task.with_options(
        name=stage.kind,
        task_run_name=stage.name,
        retries=executor.retries,
        retry_delay_seconds=[executor.retry_delay_seconds * 2**retry for retry in range(min(executor.retries, 10))],
    )
    try:
        return configured(pipeline, quote(stage), run, time.monotonic())  # type: ignore[call-overload]
    except AttemptError as error:
        raise FatalError(f"{error} No retries are left. `nudgeflow run` resumes from its last checkpoint.") from error


def _may_mend(task: Any, run: Any, state: Any) -> bool:
    return not isinstance(state.data, InputError | FatalError)


@task(cache_policy=NO_CACHE, persist_result=False, retry_condition_fn=_may_mend)
def stage_task(pipeline: Pipeline, stage: Stage, run: PipelineRun, started: float) -> Outcome:
    attempt = task_run.run_count
    if attempt == 1 and (manifest := pipeline.find(stage)):
        run.link_cached(manifest)
        _say(f"{stage.name}: cached")
        return cached_outcome(stage.name)
    _say(f"{stage.name}: running" + (f", attempt {attempt}" if attempt > 1 else ""))
    reply = _launch(pipeline, stage, run)
    if reply.error:
        raise LASTING_ERRORS[reply.error](f"{stage.name}: {reply.message}")
    manifest = pipeline.adopt(stage.name, reply.key)
    # The key may have been finished by another run meanwhile, or by an attempt that died just afterwards.
    ran = run.made(manifest)
    if not ran:
        run.link_cached(manifest)
    seconds = round(time.monotonic() - started, 2)
    return {"name": stage.name, "status": "ran" if ran else "cached", "attempts": attempt, "seconds": seconds}


def _launch(pipeline: Pipeline, stage: Stage, run: PipelineRun) -> Reply:
    finished = {name: manifest.key for name, manifest in pipeline.finished.items()}
    with tempfile.TemporaryDirectory(dir=pipeline.workspace.state("tmp")) as folder:
        request = Path(folder, "request.json")
        request.write_text(Request(params=pipeline.params, finished=finished, tags=run.child_tags).model_dump_json())
        status = supervise(make_executor(pipeline.settings.executor), Attempt(pipeline, stage, request))
        if reply_path(request).exists():
            return Reply.model_validate_json(reply_path(request).read_bytes())
    if status == 2:
        raise InputError(f"{stage.name} refused its input: see the message above.")
    message = f"{stage.name} was killed by signal {-status}." if status < 0 else f"{stage.name} failed ({status=})."
    _say(message)
    raise AttemptError(message)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    get_run_logger().info(message)

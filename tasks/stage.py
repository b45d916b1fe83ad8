"""The Prefect task that brings one stage up to date, and retries it after a transient failure."""

import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.utilities.annotations import quote

from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors import make_executor
from nudgeflow.executors.base import Attempt, AttemptError, supervise
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import LASTING_ERRORS, Reply, StageRequest, reply_path, secret_sections
from nudgeflow.pipeline.runs import PipelineRun
from nudgeflow.pipeline.stage import Stage
from nudgeflow.pipeline.summary import Outcome, cached_outcome
from nudgeflow.redaction import public


class TaskOutput:
    """What a stage's task hands on. It is no dataclass, since Prefect would trace each field's value to a task too."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class StageTasks:
    """Runs a pipeline's stages by name, each as a Prefect task."""

    def __init__(self, pipeline: Pipeline, run: PipelineRun) -> None:
        self._pipeline, self._run = pipeline, run
        self.outputs: dict[str, TaskOutput] = {}

    def __call__(self, name: str, *earlier: TaskOutput | None, wait_for: TaskOutput | None = None) -> TaskOutput | None:
        """None if the settings leave the stage out. Of the `earlier` outputs, its task is given those that it reads."""
        stage = next((each for each in self._pipeline.stages if each.name == name), None)
        return self.run(stage, earlier, wait_for) if stage else None

    def run(self, stage: Stage, earlier: Iterable[TaskOutput | None], wait_for: TaskOutput | None = None) -> TaskOutput:
        executor = self._pipeline.settings.executor
        configured: Any = stage_task.with_options(
            name=stage.kind,
            task_run_name=stage.name,
            retries=executor.retries,
            retry_delay_seconds=executor.retry_delays,
        )
        inputs = [each for each in earlier if each and each.outcome["name"] in stage.inputs]
        arguments = self._pipeline, quote(stage), self._run, inputs, time.monotonic()
        try:
            self.outputs[stage.name] = configured(*arguments, wait_for=[wait_for] if wait_for else None)
        except AttemptError as error:
            cause = str(error).rstrip(".")
            raise FatalError(f"{cause}. No retries are left. Run again to resume from its last checkpoint.") from error
        return self.outputs[stage.name]


def _is_retryable(task: Any, run: Any, state: Any) -> bool:
    return not isinstance(state.data, InputError | FatalError)


@task(cache_policy=NO_CACHE, persist_result=False, retry_condition_fn=_is_retryable)
def stage_task(
    pipeline: Pipeline, stage: Stage, run: PipelineRun, inputs: list[TaskOutput], started: float
) -> TaskOutput:
    """Prefect draws its graph from `inputs`. The files themselves pass through the stage cache."""
    attempt = task_run.run_count
    if attempt == 1 and (manifest := pipeline.find(stage)):
        run.include(manifest)
        _say(f"{stage.name}: cached")
        return TaskOutput(cached_outcome(stage.name))
    _say(f"{stage.name}: running" + (f", attempt {attempt}" if attempt > 1 else ""))
    manifest = pipeline.adopt(stage.name, _attempt(pipeline, stage, run))
    # The key may have been finished by another run meanwhile, or by an attempt that died just afterwards.
    status: Literal["ran", "cached"] = "ran" if run.made(manifest) else "cached"
    run.include(manifest)
    seconds = round(time.monotonic() - started, 2)
    return TaskOutput({"name": stage.name, "status": status, "attempts": attempt, "seconds": seconds})


def _attempt(pipeline: Pipeline, stage: Stage, run: PipelineRun) -> str:
    """Returns the output's key. A failure is raised as one sentence, without secrets."""
    try:
        reply = _launch(pipeline, stage, run)
    except (InputError, FatalError):
        raise
    except AttemptError as error:
        _say(str(error))
        raise
    except Exception as error:  # the flow's own process can hit a full disk or an absent server too
        reply = Reply.failure(error)
    if reply.key:
        return reply.key
    message = f"{stage.name}: {reply.message}"
    if reply.error:
        raise LASTING_ERRORS[reply.error](message)
    _say(message)
    raise AttemptError(message)


def _launch(pipeline: Pipeline, stage: Stage, run: PipelineRun) -> Reply:
    if stage.links_to_runs:
        run.deliver()
    request = StageRequest(
        params=public(pipeline.params),
        withheld=list(secret_sections(pipeline.params)),
        finished={name: manifest.key for name, manifest in pipeline.finished.items()},
        tags=run.child_tags,
    )
    with tempfile.TemporaryDirectory(dir=pipeline.workspace.state("tmp")) as folder:
        path = Path(folder, "request.json")
        path.write_text(request.model_dump_json(), encoding="utf-8")
        status = supervise(make_executor(pipeline.settings.executor.kind), Attempt(pipeline, stage, path))
        if reply_path(path).exists():
            return Reply.model_validate_json(reply_path(path).read_bytes())
        path.with_name("probe").write_text("?")  # raises if a full disk is why there is no reply
    if status == 2:
        raise InputError(f"{stage.name} refused its input: see the message above.")
    raise AttemptError(f"{stage.name} {_ending(status)}.")


def _ending(status: int) -> str:
    if status == 128 + signal.SIGTERM:
        return "was told to stop (SIGTERM)"
    return f"was killed by signal {-status}" if status < 0 else f"failed ({status=})"


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    get_run_logger().info(message)

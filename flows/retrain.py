"""ingest → validate → prepare → sft → rl:<phase>… → export → evaluate → gate → register"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx
from prefect import flow
from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from nudgeflow.config.safeguards import cautions
from nudgeflow.pipeline.leases import leasing
from nudgeflow.pipeline.overrides import Override, resolve_run
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import ChampionMovedError
from nudgeflow.pipeline.runs import PipelineRun, pipeline_run
from nudgeflow.pipeline.summary import Outcome, cached_summary, reopen_verdict, summarise_run
from nudgeflow.report.markdown import markdown_summary
from nudgeflow.tasks.stage import run_stage
from nudgeflow.tracking.notify import notify_verdict
from nudgeflow.workspace.datasets import provide_datasets

MAX_REMATCHES = 3
VERDICT = ("evaluate", "gate", "register")


@flow(persist_result=False)
def retrain(overrides: Sequence[Override] = ()) -> dict[str, Any]:
    """Retrain in the current workspace, and promote the model if it is measurably better than the champion."""
    with resolve_run(overrides) as pipeline:
        provide_datasets(pipeline.workspace, pipeline.settings)
        pipeline.check_sources()
        if summary := cached_summary(pipeline):
            return summary
        for caution in cautions(pipeline.settings):  # now, while there is time to stop the run
            print(caution, file=sys.stderr)
        with leasing(pipeline.workspace, pipeline), pipeline_run(pipeline, str(flow_run.name), str(flow_run.id)) as run:
            outcomes = [run_stage(pipeline, stage, run) for stage in pipeline.stages if stage.name not in VERDICT]
            outcomes += _reach_verdict(pipeline, run)
    summary = summarise_run(pipeline, outcomes, run.id)
    if outcomes[-1]["status"] == "ran":  # otherwise the run that registered it has told
        notify_verdict(pipeline.settings.notify, summary)
    with suppress(httpx.HTTPError):  # the model is registered, whether or not Prefect hears of it
        create_markdown_artifact(markdown_summary(summary), key="retrain-summary")
    return summary


def _reach_verdict(pipeline: Pipeline, run: PipelineRun, rematches: int = MAX_REMATCHES) -> list[Outcome]:
    try:
        return [run_stage(pipeline, pipeline.stage(name), run) for name in VERDICT]
    except ChampionMovedError:
        reopen_verdict(pipeline)  # register may have run on another disk
        if not rematches:
            raise
    print("The registry changed meanwhile, so the model is judged again.", file=sys.stderr)
    return _reach_verdict(pipeline, run, rematches - 1)

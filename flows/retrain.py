"""The retraining flow: from the data to a registered model, which is promoted if it beats the champion."""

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
from nudgeflow.pipeline.runs import pipeline_run
from nudgeflow.pipeline.summary import cached_summary, outlook, reopen_verdict, summarise_run
from nudgeflow.report.markdown import markdown_summary
from nudgeflow.tasks.stage import StageTasks
from nudgeflow.tracking.notify import notify_verdict

MAX_EVALUATIONS = 4  # while other runs keep changing the champion


@flow(persist_result=False)
def retrain(overrides: Sequence[Override] = ()) -> dict[str, Any]:
    """Retrain in the current workspace, and promote the model if it is measurably better than the champion."""
    with resolve_run(overrides) as pipeline:
        pipeline.provide_datasets()
        pipeline.check_sources()
        if summary := cached_summary(pipeline):
            return summary
        for caution in cautions(pipeline.settings):  # now, while there is time to stop the run
            print(caution, file=sys.stderr)
        with leasing(pipeline.workspace, pipeline), pipeline_run(pipeline, str(flow_run.name), str(flow_run.id)) as run:
            run_stages(pipeline, tasks := StageTasks(pipeline, run))
    outcomes = [tasks.outputs[stage.name].outcome for stage in pipeline.stages]
    summary = summarise_run(pipeline, outcomes, run.id)
    if outcomes[-1]["status"] == "ran":  # otherwise the run that registered it has sent this
        notify_verdict(pipeline.settings.notify, summary)
    with suppress(httpx.HTTPError):  # the model is registered, whether or not Prefect hears of it
        create_markdown_artifact(markdown_summary(summary), key="retrain-summary")
    return summary


def run_stages(pipeline: Pipeline, stage: StageTasks) -> None:
    """Each call is a Prefect task. It does nothing if the settings leave that stage out."""
    rows = stage("ingest")
    profile = stage("validate", rows)
    splits = stage("prepare", rows, wait_for=profile)
    splits = stage("distil", splits) or splits
    ratings = stage("ratings", splits)

    start = stage("start", splits, ratings)
    for line in outlook(pipeline):  # `start` has found the rows that are new
        print(line, file=sys.stderr, flush=True)
    reward_model = stage("reward-model", splits)
    warm_start = stage("warm-start", splits, start, reward_model)
    models = [stage("sft", splits, start, reward_model)]
    for phase in pipeline.settings.rl.phases:
        models.append(stage(f"rl:{phase.name}", splits, start, reward_model, warm_start, *models))
    models.append(stage("feedback", splits, ratings, start, *models))
    export = stage("export", splits, start, reward_model, *models)

    for attempt in range(1, MAX_EVALUATIONS + 1):
        try:
            scores = stage("evaluate", splits, ratings, start, reward_model, export, *models)
            verdict = stage("gate", splits, ratings, start, export, scores, *models)
            stage("register", profile, splits, ratings, export, scores, verdict, *models)
            return
        except ChampionMovedError:
            reopen_verdict(pipeline)  # register has done this too, but perhaps on another disk
            if attempt == MAX_EVALUATIONS:
                raise
            print("The registry changed meanwhile, so the model is judged again.", file=sys.stderr)

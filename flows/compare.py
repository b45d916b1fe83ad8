"""ingest → validate → prepare → sft, once; then for each seed and method, rl:<phase>… → score"""

import sys
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from nudgeflow.comparison.results import plot_curves, plot_scores, summarise
from nudgeflow.comparison.trials import RESULT, Study, StudyPlan
from nudgeflow.pipeline.leases import leasing
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.runs import PipelineRun, pipeline_run
from nudgeflow.pipeline.stage import Stage
from nudgeflow.system.files import write_json
from nudgeflow.tasks.stage import StageTasks, TaskOutput
from nudgeflow.tracking.record import numbers_in

TAGS = {"mlflow.source.name": "nudgeflow compare"}


@flow(persist_result=False)
def compare(plan: StudyPlan) -> dict[str, Any]:
    """Train each method with each seed from one SFT model, and report how they differ. Nothing is registered."""
    study = Study(plan)
    shared = study.pipeline
    name, params = f"compare {flow_run.name}", {"compare": plan.model_dump(exclude={"overrides"})}
    with leasing(shared.workspace), pipeline_run(shared, name, str(flow_run.id), TAGS, params) as run:
        outputs = _run_stages(shared, study.shared, run, [])
        study.share_stages()
        for number, trial in enumerate(study.all_trials, 1):
            print(f"[{number}/{len(study.all_trials)}] {trial.title}", file=sys.stderr, flush=True)
            with pipeline_run(trial.pipeline, trial.title, str(flow_run.id), run.child_tags) as trial_run:
                _run_stages(trial.pipeline, trial.stages, trial_run, outputs)
        return _report(study, run)


def _run_stages(
    pipeline: Pipeline, stages: list[Stage], run: PipelineRun, earlier: list[TaskOutput]
) -> list[TaskOutput]:
    tasks, outputs = StageTasks(pipeline, run), list(earlier)
    for stage in stages:
        outputs.append(tasks.run(stage, outputs))
    return outputs


def _report(study: Study, run: PipelineRun) -> dict[str, Any]:
    runs, folder, run_id = [trial.record() for trial in study.trials], study.folder, run.deliver()
    result: dict[str, Any] = summarise(runs, study.plan.clock) | {
        "before_rl": study.before_rl.benchmarks if study.before_rl else {},
        "runs": runs,
        "path": str(folder),
        "mlflow_run_id": run_id,
    }
    plot_curves(result, folder / "curves.png")
    plot_scores(result, folder / "scores.png")
    for method in result["methods"]:
        figures = {name: method[name] for name in ("scores", "minus_baseline", "cost")}
        run.tracker.log_totals(run_id, numbers_in({method["name"]: figures}))
    run.tracker.client.log_artifacts(run_id, str(folder))
    run.tracker.client.log_dict(run_id, result, RESULT)
    write_json(folder / RESULT, result)  # last, since it tells a later command that nothing is left to do
    return result

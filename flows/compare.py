"""ingest → validate → prepare → sft, once; then for each seed and method, rl:<phase>… → score"""

import sys
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from nudgeflow.comparison.plots import plot_curves, plot_scores
from nudgeflow.comparison.summary import summarise
from nudgeflow.comparison.trials import RESULT, Comparison, Plan, Trial
from nudgeflow.pipeline.leases import leasing
from nudgeflow.pipeline.pipeline_run import PipelineRun, pipeline_run
from nudgeflow.system.files import write_json
from nudgeflow.tasks.stage import run_stage
from nudgeflow.tracking.record import numbers_in
from nudgeflow.workspace.datasets import provide_datasets

TAGS = {"mlflow.source.name": "nudgeflow compare"}


@flow(persist_result=False)
def compare(plan: Plan) -> dict[str, Any]:
    """Train each method with each seed from one SFT model, and report how they differ. Nothing is registered."""
    comparison = Comparison(plan)
    shared = comparison.pipeline
    provide_datasets(shared.workspace, shared.settings)
    name, params = f"compare {flow_run.name}", {"compare": plan.model_dump(exclude={"overrides"})}
    with leasing(shared.workspace), pipeline_run(shared, name, str(flow_run.id), TAGS, params) as run:
        for stage in comparison.shared:
            run_stage(shared, stage, run)
        comparison.share_stages()
        for number, trial in enumerate(comparison.all_trials, 1):
            print(f"[{number}/{len(comparison.all_trials)}] {trial.title}", file=sys.stderr, flush=True)
            _run_trial(trial, run)
        return _report(comparison, run)


def _run_trial(trial: Trial, parent: PipelineRun) -> None:
    with pipeline_run(trial.pipeline, trial.title, str(flow_run.id), parent.child_tags) as run:
        for stage in trial.stages:
            run_stage(trial.pipeline, stage, run)


def _report(comparison: Comparison, run: PipelineRun) -> dict[str, Any]:
    runs, folder, run_id = [trial.record() for trial in comparison.trials], comparison.folder, run.deliver()
    result: dict[str, Any] = summarise(runs, comparison.plan.clock) | {
        "before_rl": comparison.before_rl.benchmarks if comparison.before_rl else {},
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

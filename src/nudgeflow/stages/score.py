"""Scores the last model on the benchmarks, for `nudgeflow compare`. Holdout is left to the gate."""

from typing import Any

from nudgeflow.evaluation.evaluator import Evaluator, SavedModel, open_evaluator
from nudgeflow.evaluation.sets import distinct_problems
from nudgeflow.models.loading import task_model
from nudgeflow.pipeline.context import Context
from nudgeflow.rewards.base import GraderOutageError
from nudgeflow.sampling.forms import pipeline_form
from nudgeflow.system.files import write_json_lines
from nudgeflow.training.validation import mean_score


def run(context: Context) -> dict[str, Any]:
    base = task_model(context.settings, context.prepared)
    form = pipeline_form(context.settings, context.problems)
    options = {"progress": context.progress.update, "as_served": False, "form": form}
    with open_evaluator(context.settings, base, context.evaluation_reward_model, **options) as evaluator:
        return {name: _score(context, evaluator, name) for name in context.settings.benchmarks}


def _score(context: Context, evaluator: Evaluator, name: str) -> float:
    last = next(each for each in context.stage.inputs if each.partition(":")[0] in ("sft", "rl"))
    trained = context.trained(last)
    model = SavedModel(last, "", lambda: trained / "model" if trained else context.start_model)
    problems, notes = distinct_problems(context.evaluation_set(name), name, context.settings.evaluation.cap(name))
    context.notes += notes
    rows: list[dict[str, Any]] = []
    for [episode] in evaluator.run(model, name, problems):
        grade, response = episode.grade, episode.turns[-1].response
        assert grade and response
        if grade.is_outage:  # the other runs of the comparison are scored apart, so it cannot be left out for all
            raise GraderOutageError(f"An answer on {name} could not be graded: {grade.detail}")
        rows.append({"id": episode.problem.id, "reward": grade.reward, "text": response.text})
    write_json_lines(context.output / f"{name}.jsonl", rows)
    return mean_score([evaluator.metric.score(row["reward"]) for row in rows])

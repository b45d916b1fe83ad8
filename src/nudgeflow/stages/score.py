"""Scores the last model on the benchmarks, for `nudgeflow compare`. Holdout is left to the gate."""

from typing import Any

from nudgeflow.pipeline.context import Context
from nudgeflow.rewards.earning import earned_grades
from nudgeflow.rewards.graders import PerBatchGrader, Router
from nudgeflow.rewards.metric import Metric
from nudgeflow.rewards.outages import GraderOutageError
from nudgeflow.sampling import respond
from nudgeflow.stages.evaluation_grader import evaluation_grader
from nudgeflow.stages.scored_problems import scored_problems
from nudgeflow.stages.starting_model import starting_model
from nudgeflow.system.files import write_json_lines
from nudgeflow.training.validation import mean_score


def run(context: Context) -> dict[str, Any]:
    with evaluation_grader(context)() as grader:
        return {name: _score(context, grader, name) for name in context.settings.data.benchmarks}


def _score(context: Context, grader: Router, name: str) -> float:
    settings, problems = context.settings, scored_problems(context, name)
    trained = context.trained(next(each for each in context.stage.inputs if each.partition(":")[0] in ("sft", "rl")))
    responses = respond(
        starting_model(context),
        settings.compute,
        trained and trained / "model",
        problems,
        max_new_tokens=settings.evaluation.max_new_tokens,
        progress=lambda done, total: context.progress.update(done, total, {}, name),
    )
    metric = Metric.of(settings.evaluation, settings.evaluation_rewards)
    answers = [greedy for [greedy] in responses]
    grades = earned_grades(PerBatchGrader(grader, f"answers on {name}"), problems, answers, metric.truncated)
    if outage := next((grade for grade in grades if grade.is_outage), None):
        # The other runs of the comparison are scored apart, so the problem cannot be left out for all.
        raise GraderOutageError(f"An answer on {name} could not be graded: {outage.detail}")
    rows = zip(problems, grades, answers, strict=True)
    write_json_lines(
        context.output / f"{name}.jsonl",
        ({"id": problem.id, "reward": grade.reward, "text": answer.text} for problem, grade, answer in rows),
    )
    return mean_score([metric.score(grade.reward) for grade in grades])

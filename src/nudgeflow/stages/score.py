"""Scores the last model on the benchmarks, for `nudgeflow compare`. Holdout is left to the gate."""

from typing import Any

from nudgeflow.files import write_json_lines
from nudgeflow.rewards.base import Grader
from nudgeflow.rewards.graders import open_grader
from nudgeflow.sampling import respond
from nudgeflow.stages.context import Context
from nudgeflow.stages.scored_problems import scored_problems
from nudgeflow.stages.starting_model import starting_model
from nudgeflow.training.validation import mean_reward


def run(context: Context) -> dict[str, Any]:
    with open_grader(context.settings.rewards, context.trained("reward-model")) as grader:
        return {name: _score(context, grader, name) for name in context.settings.data.benchmarks}


def _score(context: Context, grader: Grader, name: str) -> float:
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
    texts = [greedy.text for [greedy] in responses]
    grades = grader.grade(problems, texts)
    rows = zip(problems, grades, texts, strict=True)
    write_json_lines(
        context.output / f"{name}.jsonl",
        ({"id": problem.id, "reward": grade.reward, "text": text} for problem, grade, text in rows),
    )
    return mean_reward(grades)

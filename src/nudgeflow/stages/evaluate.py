"""Scores the export, the models it came from and the champion, all on the same problems."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from statistics import fmean
from typing import Any

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.data.records import column_name
from nudgeflow.evaluation.scores import Result, compare_models, metric_name, results_file, score
from nudgeflow.evaluation.slices import assign_slices, compare_slices
from nudgeflow.files import write_json, write_json_lines
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader
from nudgeflow.rewards.graders import open_grader
from nudgeflow.stages.answers import Contestant, answers
from nudgeflow.stages.context import Context
from nudgeflow.stages.scored_problems import scored_problems


def run(context: Context) -> dict[str, Any]:
    settings, summary, slices = context.settings.evaluation, {}, {}
    with ExitStack() as stack:
        grader = stack.enter_context(open_grader(context.settings.rewards, context.trained("reward-model")))
        models = list(_contestants(context, stack))
        for set_name in (*SPLITS, *context.settings.data.benchmarks):
            problems = scored_problems(context, set_name)
            with_phases = set_name == "validation" or settings.phases == "all"
            entered = [model for model in models if with_phases or not model.name.startswith("rl:")]
            results = _score_set(context, grader, entered, set_name, problems)
            for name, rows in results.items():
                write_json_lines(results_file(context.output, set_name, name), rows)
            distribution = "out" if set_name in settings.out_of_distribution else "in"
            summary[set_name] = {
                "metric": metric_name(problems),
                "distribution": distribution,
                **compare_models(results),
            }
            slices[set_name] = compare_slices(results)
    for column in settings.slice_by or ():
        if not any(column_name(column) in columns for columns in slices.values()):
            context.notes.append(f"evaluation.slice_by names {column!r}, but no set has such a column of short values.")
    write_json(context.output / "standing.json", context.ingredients["standing"])
    # Only the file has the slices, as every number in a stage's result becomes a metric in MLflow.
    write_json(context.output / "summary.json", {name: summary[name] | {"slices": slices[name]} for name in summary})
    context.run.attach(context.output / "results")
    context.run.attach(context.output / "summary.json")
    return summary


def _contestants(context: Context, stack: ExitStack) -> Iterator[Contestant]:
    finished = context.pipeline.finished
    yield Contestant("base", context.ingredients["models"][0], lambda: None)
    for name in context.stage.inputs:
        if (name == "sft" or name.startswith("rl:")) and (folder := context.trained(name)):
            yield Contestant(name, finished[name].digest("model"), partial(folder.joinpath, "model"))
    yield Contestant("final", finished["export"].digest(), partial(context.pipeline.folder, "export"))
    if champion := context.ingredients["standing"]["champion"]:
        download = cache(lambda: stack.enter_context(context.registry.weights(champion["version"])))
        yield Contestant("champion", champion["model_digest"], download)


def _score_set(
    context: Context, grader: Grader, models: Sequence[Contestant], set_name: str, problems: list[Problem]
) -> dict[str, list[Result]]:
    greedy = {model.name: [group[0] for group in answers(context, model, set_name, problems)] for model in models}
    grades = {name: grader.grade(problems, [answer["text"] for answer in given]) for name, given in greedy.items()}
    incumbent = grades.get("champion") or grades["base"]
    slices = assign_slices(problems, context.settings.evaluation.slice_by)
    results = {}
    for model in models:
        rows = zip(problems, grades[model.name], incumbent, greedy[model.name], strict=True)
        results[model.name] = [
            Result(
                id=problem.id,
                score=score(problem, grade, rival),
                verdict=grade.verdict,
                reward=grade.reward,
                slices=slices[problem.id],
                **said,
            )
            for problem, grade, rival, said in rows
        ]
        if context.settings.evaluation.sampling:
            sampled = _score_samples(context, grader, model, set_name, problems, incumbent)
            for result, (scores, truncated) in zip(results[model.name], sampled, strict=True):
                result["sample_scores"], result["samples_truncated"] = scores, truncated
    return results


def _score_samples(
    context: Context, grader: Grader, model: Contestant, set_name: str, problems: list[Problem], incumbent: list[Grade]
) -> Iterator[tuple[list[float], float]]:
    """For each problem, the scores of its sampled answers and the share of them that was cut."""
    groups = answers(context, model, set_name, problems, sampled=True)
    repeated = [problem for problem, group in zip(problems, groups, strict=True) for _ in group]
    grades = iter(grader.grade(repeated, [answer["text"] for group in groups for answer in group]))
    for problem, group, rival in zip(problems, groups, incumbent, strict=True):
        scores = [score(problem, next(grades), rival) for _ in group]
        yield [value for value in scores if value is not None], fmean(answer["truncated"] for answer in group)

"""Scores the export, the models it came from and the champion, all on the same problems."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.evaluation.intervals import paired_difference
from nudgeflow.evaluation.scores import Result, metric_name, results_file, score, scores_by_id, summarise
from nudgeflow.files import digest_value, write_json, write_json_lines
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader
from nudgeflow.rewards.graders import open_grader
from nudgeflow.stages.answers import Contestant, answers
from nudgeflow.stages.context import Context


def run(context: Context) -> dict[str, Any]:
    summary = {}
    with ExitStack() as stack:
        grader = stack.enter_context(open_grader(context.settings.rewards, context.trained("reward-model")))
        models = list(_contestants(context, stack))
        for set_name, problems in _sets(context):
            with_phases = set_name == "validation" or context.settings.evaluation.phases == "all"
            entered = [model for model in models if with_phases or not model.name.startswith("rl:")]
            results = _score_set(context, grader, entered, set_name, problems)
            for name, rows in results.items():
                write_json_lines(results_file(context.output, set_name, name), rows)
            summary[set_name] = _summarise_set(problems, results)
    write_json(context.output / "standing.json", context.ingredients["standing"])
    write_json(context.output / "summary.json", summary)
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


def _sets(context: Context) -> Iterator[tuple[str, list[Problem]]]:
    caps = context.settings.evaluation.max_problems
    for name in (*SPLITS, *context.settings.data.benchmarks):
        problems = context.problems(name if name in SPLITS else f"benchmarks/{name}")
        # An order that depends on neither the file's order nor the hash that chose the split.
        problems.sort(key=lambda problem: digest_value(problem.id))
        if problems:
            yield name, problems[: caps.get(name) if isinstance(caps, dict) else caps]
        else:
            context.notes.append(f"{name} has no problems, so nothing was scored on it.")


def _score_set(
    context: Context, grader: Grader, models: Sequence[Contestant], set_name: str, problems: list[Problem]
) -> dict[str, list[Result]]:
    greedy = {model.name: [group[0] for group in answers(context, model, set_name, problems)] for model in models}
    grades = {name: grader.grade(problems, [answer["text"] for answer in given]) for name, given in greedy.items()}
    incumbent = grades.get("champion") or grades["base"]
    results = {}
    for model in models:
        rows = zip(problems, grades[model.name], incumbent, greedy[model.name], strict=True)
        results[model.name] = [
            Result(
                id=problem.id, score=score(problem, grade, rival), verdict=grade.verdict, reward=grade.reward, **said
            )
            for problem, grade, rival, said in rows
        ]
        if context.settings.evaluation.sampling:
            sampled = _score_samples(context, grader, model, set_name, problems, incumbent)
            for result, scores in zip(results[model.name], sampled, strict=True):
                result["sample_scores"] = scores
    return results


def _score_samples(
    context: Context, grader: Grader, model: Contestant, set_name: str, problems: list[Problem], incumbent: list[Grade]
) -> Iterator[list[float]]:
    groups = answers(context, model, set_name, problems, sampled=True)
    repeated = [problem for problem, group in zip(problems, groups, strict=True) for _ in group]
    grades = iter(grader.grade(repeated, [answer["text"] for group in groups for answer in group]))
    for problem, group, rival in zip(problems, groups, incumbent, strict=True):
        scores = [score(problem, next(grades), rival) for _ in group]
        yield [value for value in scores if value is not None]


def _summarise_set(problems: list[Problem], results: dict[str, list[Result]]) -> dict[str, Any]:
    final = scores_by_id(results["final"])
    rivals = [name for name in ("base", "sft", "champion") if name in results]
    return {
        "metric": metric_name(problems),
        "models": {name: summarise(rows) for name, rows in results.items()},
        "final_minus": {name: paired_difference(final, scores_by_id(results[name])) for name in rivals},
    }

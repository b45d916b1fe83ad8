"""Scores the export, the models it came from, the champion and its challengers, all on the same problems."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from typing import Any

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import TASK_FILE
from nudgeflow.data.records import column_name
from nudgeflow.evaluation.breakdown import compare_slices
from nudgeflow.evaluation.evaluator import SavedModel, SetScoring
from nudgeflow.evaluation.intervals import format_difference
from nudgeflow.evaluation.likelihood import counts_likelihood
from nudgeflow.evaluation.scores import Result, compare_models, results_file
from nudgeflow.evaluation.sets import COMMONEST, HOLDOUT, NEW_ROWS, commonest_answer
from nudgeflow.pipeline.baselines import EXAM, Baselines
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.models import stage_evaluator, trained_models
from nudgeflow.pipeline.store import Manifest
from nudgeflow.problem import Problem, as_rows
from nudgeflow.rewards.base import grader_name
from nudgeflow.sampling.forms import pipeline_form
from nudgeflow.system.files import write_json, write_json_lines

NOTABLE_SHARE = 0.2  # of a model's answers that earn nothing for their form


def run(context: Context) -> dict[str, Any]:
    settings, summary, slices = context.settings.evaluation, {}, {}
    shifts = context.settings.gym.shifts if context.settings.gym else {}
    context.inputs["export"].verify()
    with ExitStack() as stack:
        evaluator = stack.enter_context(stage_evaluator(context, pipeline_form(context.settings, context.problems)))
        sets = {name: context.evaluation_set(name) for name in (*SPLITS, *context.settings.benchmarks)}
        baselines = Baselines(context, evaluator, sets, stack)
        scorings = {name: SetScoring(evaluator, name, rows) for name, rows in (sets | baselines.sets).items()}
        models = [*_own_models(context), *baselines.saved_models]

        def takes_part(model: SavedModel, set_name: str) -> bool:
            if set_name in baselines.sets or model.name in baselines.challengers:
                return baselines.needs(model.name, set_name)
            return set_name == "validation" or settings.phases == "all" or not model.name.startswith("rl:")

        for model, set_name in product(models, scorings):
            if takes_part(model, set_name):
                scorings[set_name].answer(model, sampled=bool(settings.sampling) and set_name in sets)
        commonest = commonest_answer([*context.problems("train"), *context.problems("sft")])
        for set_name, scoring in scorings.items():
            scored_models = [each for each in models if takes_part(each, set_name)]
            results = _score_set(
                scoring, scored_models, baselines.incumbent, bool(settings.sampling) and set_name in sets
            )
            if set_name in (HOLDOUT, NEW_ROWS) and counts_likelihood(context.settings, scoring.problems):
                compared = ("final", baselines.incumbent, *baselines.challengers)
                _add_likelihoods(scoring, [each for each in scored_models if each.name in compared], results)
            constant = scoring.score_constant(commonest) if commonest and set_name in (HOLDOUT, NEW_ROWS) else []
            for name, rows in (results | {COMMONEST: constant}).items():
                if rows:
                    write_json_lines(results_file(context.output, set_name, name), rows)
            context.notes += scoring.notes
            if set_name == NEW_ROWS:  # the new model has trained on them
                continue
            scores = (row["score"] for rows in results.values() for row in rows)
            summary[set_name] = {
                "metric": "success rate" if context.settings.gym else scoring.metric.name(scoring.problems, scores),
                "distribution": "out" if set_name in (*settings.out_of_distribution, *shifts) else "in",
                **compare_models(results),
            }
            slices[set_name] = {} if context.settings.gym else compare_slices(results)
            if set_name == HOLDOUT:
                context.notes += _holdout_notes(context, summary[set_name], scoring.problems)
        for name in baselines.sets:
            write_json_lines(context.output / f"{name}.jsonl", as_rows(scorings[name].problems))
        write_json(context.output / EXAM, baselines.record({name: each.problems for name, each in scorings.items()}))
    for column in settings.slice_by or ():
        if not any(column_name(column) in columns for columns in slices.values()):
            context.notes.append(f"evaluation.slice_by names {column!r}, but no set has such a column of short values.")
    # Only the file has the slices, as every number in a stage's result becomes a metric in MLflow.
    write_json(context.output / "summary.json", {name: summary[name] | {"slices": slices[name]} for name in summary})
    context.run.attach(context.output / "results")
    context.run.attach(context.output / "summary.json")
    return summary


def _own_models(context: Context) -> Iterator[SavedModel]:
    export = context.inputs["export"]
    final = SavedModel("final", export.manifest.digest(), lambda: export.folder, exported=True)
    if (shipped := context.inputs.get(export.result["shipped"])) and _is_copy(export.manifest, shipped.manifest):
        final = replace(final, copy_of=shipped.manifest.digest("model"))
    yield SavedModel("base", context.key_inputs["models"][0], lambda: None)
    for model in trained_models(context):
        yield replace(final, name=model.name) if model.name == export.result["shipped"] else model
    yield final


def _is_copy(export: Manifest, stage: Manifest) -> bool:
    trained = {name.removeprefix("model/"): sha for name, sha in stage.files.items() if name.startswith("model/")}
    return trained == {name: sha for name, sha in export.files.items() if name != TASK_FILE}


def _score_set(
    scoring: SetScoring, models: Sequence[SavedModel], incumbent: str, sampled: bool
) -> dict[str, list[Result]]:
    results = scoring.score(models, incumbent)
    for model in models if sampled else ():
        samples = scoring.score_samples(model, results[incumbent])
        for result, (scores, truncated) in zip(results[model.name], samples, strict=True):
            result["sample_scores"] = [] if result["score"] is None else scores
            result["samples_truncated"] = truncated
    return results


def _add_likelihoods(scoring: SetScoring, models: Sequence[SavedModel], results: Mapping[str, list[Result]]) -> None:
    for model in models if len(models) > 1 else ():
        logprobs = scoring.likelihoods(model)
        for result in (each for each in results[model.name] if each["id"] in logprobs):
            result["reference_logprob"] = logprobs[result["id"]]


def _holdout_notes(context: Context, scored: Mapping[str, Any], problems: Sequence[Problem]) -> Iterator[str]:
    """What a reader of the verdict should know of the scores behind it."""
    settings = context.settings
    if (shipped := context.inputs["export"].result["shipped"]) != "sft" and (gain := scored["final_minus"].get("sft")):
        later = "later training" if shipped == "feedback" else "RL"
        yield f"On holdout, which does not choose the stage, {later} added {format_difference(gain)} points to SFT."
    for name in ("final", "champion" if "champion" in scored["models"] else "base"):
        figures = scored["models"][name]
        if failures := figures["grader_failures"]:
            yield f"The grader gave no reward to {failures} holdout answers of {name}. They count as 0."
        if figures["truncated"] >= NOTABLE_SHARE and settings.evaluation.truncated == "zero":
            yield (
                f"{figures['truncated']:.0%} of the holdout answers of {name} were truncated, and count as 0. "
                "If it only needs more room, raise evaluation.max_new_tokens."
            )
        elif figures["unfinished_thinking"] >= NOTABLE_SHARE:
            share = figures["unfinished_thinking"]
            yield f"In {share:.0%} of its holdout answers, {name} never got past its thinking. They count as 0."
    if any(_rl_optimised_its_grader(settings, problem) for problem in problems):
        yield (
            "Warning: the models are scored by the reward model that RL optimised, so a gain may only exploit its "
            "flaws. Name another in evaluation.reward_model, or a grader in evaluation.graders."
        )


def _rl_optimised_its_grader(settings: Settings, problem: Problem) -> bool:
    both = (settings.rewards, settings.evaluation_rewards)
    models = {each.reward_model and (each.reward_model.name, each.reward_model.revision) for each in both}
    by_reward_model = all(grader_name(each, problem) == "reward-model" for each in both)
    return bool(settings.rl.phases) and by_reward_model and len(models) == 1

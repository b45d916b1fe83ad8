"""`nudgeflow evaluate`: scores any models on the workspace's sets, and trains nothing."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, redirect_stdout
from itertools import product
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from nudgeflow.cli.stage import update
from nudgeflow.cli.tables import print_table
from nudgeflow.config.loading import suggest
from nudgeflow.config.pipeline import SPLITS
from nudgeflow.data.asking import CannotAskError
from nudgeflow.errors import InputError
from nudgeflow.evaluation.breakdown import break_down
from nudgeflow.evaluation.evaluator import SavedModel, SetScoring, open_evaluator
from nudgeflow.evaluation.intervals import format_difference, paired_difference
from nudgeflow.evaluation.scores import scores_by_id, summarise
from nudgeflow.models.loading import task_model
from nudgeflow.pipeline.context import evaluation_file
from nudgeflow.pipeline.keys import check_sandbox, ingested_kinds, needed_graders
from nudgeflow.pipeline.leases import leasing
from nudgeflow.pipeline.models import as_place, named_model
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.progress import Progress
from nudgeflow.problem import read_problems
from nudgeflow.report.formats import score_with_interval
from nudgeflow.system.commands import exit_on_sigterm
from nudgeflow.system.files import write_json_lines
from nudgeflow.tracking.registry import Registry
from nudgeflow.workspace.datasets import provide_datasets


def evaluate(arguments: argparse.Namespace) -> None:
    exit_on_sigterm()
    places = {name: as_place(name) for name in arguments.models}
    with redirect_stdout(sys.stderr):
        result = _evaluate(Pipeline.load(arguments.overrides), places, arguments.on)
    if arguments.json:
        print(json.dumps(result))
        return
    for name, models in result["sets"].items():
        _print_set(name, models)
    for note in result["notes"]:
        print(f"Note: {note}")
    print(f"Every answer, beside its gold: {result['answers']}")


def _evaluate(pipeline: Pipeline, places: dict[str, str], chosen: Sequence[str]) -> dict[str, Any]:
    settings, workspace = pipeline.settings, pipeline.workspace
    known = [*SPLITS, *settings.benchmarks]
    if unknown := [name for name in chosen if name not in known]:
        raise InputError(f"--on {unknown[0]}: no such set. {suggest(unknown[0], known)} data.benchmarks adds more.")
    provide_datasets(workspace, settings)
    registry = Registry(workspace, settings.tracking.model_name)
    with ExitStack() as stack:
        models = {name: named_model(place, settings.model, registry, stack) for name, place in places.items()}
        stack.enter_context(leasing(workspace))
        for stage in ("ingest", "prepare"):
            update(pipeline, pipeline.stage(stage), is_tracked=False)
        graders = needed_graders(settings, ingested_kinds(pipeline.finished))
        check_sandbox(settings, graders)
        base, progress = (
            task_model(settings, pipeline.folder("prepare")),
            stack.enter_context(closing(Progress("evaluate"))),
        )
        evaluator = stack.enter_context(
            open_evaluator(settings, base, _reward_model(pipeline, graders), progress=progress.update)
        )
        folder = Path(mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M-"), dir=workspace.state("evaluations")))
        result: dict[str, Any] = {"sets": {}, "notes": [], "answers": str(folder)}
        scorings = {
            name: SetScoring(evaluator, name, list(read_problems(pipeline.folder("prepare") / evaluation_file(name))))
            for name in chosen or known
        }
        for model, scoring in product(models.values(), scorings.values()):
            try:
                scoring.answer(model)
            except CannotAskError as error:
                raise InputError(f"{model.name} cannot be scored on {scoring.set_name}, as {error}.") from error
        for name, scoring in scorings.items():
            result["sets"][name] = _score(scoring, models, folder / f"{name}.jsonl")
            result["notes"] += scoring.notes
    return result


def _reward_model(pipeline: Pipeline, graders: Sequence[str]) -> Path | None:
    """The one that the workspace trains, if that is what scores models."""
    stage = next((each for each in pipeline.stages if each.name == "reward-model"), None)
    if stage is None or pipeline.settings.evaluation.reward_model or "reward-model" not in graders:
        return None
    if not pipeline.find(stage):
        raise InputError("The reward model that scores models is not trained yet. Run `nudgeflow stage reward-model`.")
    return pipeline.folder(stage.name)


def _score(scoring: SetScoring, models: dict[str, SavedModel], answers: Path) -> dict[str, Any]:
    """The first model is the one that the others are compared with."""
    first = next(iter(models.values())).name
    scored = scoring.score(list(models.values()), first)
    problems, baseline = {each.id: each for each in scoring.problems}, scores_by_id(scored[first])
    rows = [
        {"model": name, "prompt": problems[row["id"]].prompt, "gold": problems[row["id"]].reference, **row}
        for name, model in models.items()
        for row in scored[model.name]
    ]
    write_json_lines(answers, rows)
    metric = scoring.metric.name(scoring.problems, (row["score"] for row in rows))
    return {
        name: {"metric": metric, **summarise(scored[model.name]), **break_down(problems, scored[model.name])}
        | {
            "minus_first": None
            if model.name == first
            else paired_difference(scores_by_id(scored[model.name]), baseline)
        }
        for name, model in models.items()
    }


def _print_set(name: str, models: dict[str, Any]) -> None:
    first = next(iter(models))
    has_classes = any("macro_f1" in figures for figures in models.values())
    header = [name, f"{models[first]['metric']} % [95%]", "gain over the first", "problems", "truncated"]
    rows = [
        [
            model,
            score_with_interval(figures),
            format_difference(figures["minus_first"]) if figures["minus_first"] else "",
            str(figures["problems"]),
            f"{figures['truncated']:.0%}",
            *([f"{100 * figures.get('macro_f1', 0):.1f}"] * has_classes),
        ]
        for model, figures in models.items()
    ]
    print_table([*header, *(["macro F1"] * has_classes)], rows)
    if parts := sorted({part for figures in models.values() for part in figures.get("parts", ())}):
        own = [figures.get("parts", {}) for figures in models.values()]
        cells = [
            [part, *(f"{100 * each[part]['score']:.1f}" if part in each else "" for each in own)] for part in parts
        ]
        print_table([f"{name}, by field or part", *models], cells)

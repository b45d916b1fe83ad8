"""The command that scores models, endpoints and files of answers on the workspace's sets, without training."""

import json
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from nudgeflow.cli.options import AT_LEAST_ONE, Json, Overrides, check_endpoints, is_url
from nudgeflow.cli.run import run_unless_cached
from nudgeflow.cli.tables import print_table
from nudgeflow.config.loading import suggest
from nudgeflow.config.pipeline import SPLITS
from nudgeflow.config.rewards import EndpointSettings
from nudgeflow.config.settings import Settings
from nudgeflow.data.asking import CannotAskError
from nudgeflow.errors import InputError
from nudgeflow.pipeline.graders import check_sandbox, ingested_kinds, needed_graders
from nudgeflow.pipeline.leases import leasing
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.progress import Progress
from nudgeflow.problem import read_problems
from nudgeflow.report.formats import score_with_interval
from nudgeflow.system.commands import exit_on_sigterm
from nudgeflow.system.files import write_json_lines

if TYPE_CHECKING:
    from nudgeflow.evaluation.evaluator import SetScoring
    from nudgeflow.evaluation.outside import Answerer
    from nudgeflow.evaluation.scores import Result


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    key_variable: str | None


@dataclass(frozen=True)
class File:
    path: Path
    column: str | None


Place = str | Endpoint | File  # text names a saved model


def evaluate(
    *models: Annotated[str, AT_LEAST_ONE],
    on: Annotated[Sequence[str], Parameter(metavar="SET")] = (),
    endpoint_model: Annotated[Sequence[str], Parameter(metavar="NAME")] = (),
    api_key_variable: Annotated[Sequence[str], Parameter(metavar="VARIABLE")] = (),
    answer_column: Annotated[str | None, Parameter(metavar="COLUMN")] = None,
    overrides: Overrides = (),
    as_json: Json = False,
) -> None:
    """Score any models on the workspace's sets, without training.

    A model is champion, a version's number, base, a folder, or a hub name with
    an optional @REVISION. It may also be the URL of an OpenAI-compatible API, or
    a file with the prompt's columns and an answer to each row.

    For example:
      nudgeflow evaluate champion 7 ./my-model
      nudgeflow evaluate base Qwen/Qwen3-0.6B --on validation
      nudgeflow evaluate champion --set 'data.benchmarks=[june]' --on june --json
      nudgeflow evaluate answers.csv champion
      nudgeflow evaluate http://localhost:8000/v1 champion --endpoint-model qwen

    Args:
        models: The others are compared with the first.
        on: Only this set. May be repeated.
        endpoint_model: The endpoint's name for its model. Give one for each URL.
        api_key_variable: The environment variable with the key. One for each URL.
        answer_column: A file's column of answers. By default answer, response or prediction.
    """
    exit_on_sigterm()
    endpoints = iter(_endpoints([name for name in models if is_url(name)], endpoint_model, api_key_variable))
    places: dict[str, Place] = {}
    for name in models:
        place = next(endpoints) if is_url(name) else _local_place(name, answer_column)
        places[f"{place.model} at {name}" if isinstance(place, Endpoint) else name] = place
    with redirect_stdout(sys.stderr):
        result = _evaluate(Pipeline.load(overrides), places, on)
    if as_json:
        print(json.dumps(result))
        return
    for name, scores in result["sets"].items():
        _print_set(name, scores)
    for note in result["notes"]:
        print(f"Note: {note}")
    print(f"Every answer, beside its gold: {result['answers']}")


def _endpoints(urls: Sequence[str], models: Sequence[str], variables: Sequence[str]) -> list[Endpoint]:
    """No key goes to a URL that it was not named for."""
    if len(models) != len(urls) or len(variables) not in (0, len(urls)):
        raise InputError("Give one --endpoint-model for each URL, and one --api-key-variable for each or for none.")
    check_endpoints(urls, variables)
    return [Endpoint(*each) for each in zip_longest(urls, models, variables)]


def _local_place(name: str, answer_column: str | None) -> Place:
    from nudgeflow.pipeline.models import VERSION, as_place

    is_file = Path(name).is_file() and name != "base" and not VERSION.fullmatch(name)
    return File(Path(name).resolve(), answer_column) if is_file else as_place(name)


def _answerer(place: Endpoint | File, settings: Settings, stack: ExitStack) -> "Answerer":
    from nudgeflow.evaluation.answer_file import AnswerFile
    from nudgeflow.evaluation.hosted import HostedModel

    if settings.environment:
        raise InputError("An endpoint or a file of answers cannot act in `environment`. Score only models here.")
    if isinstance(place, File):
        return AnswerFile(place.path, place.column, settings)
    limits = EndpointSettings(api_key_variable=place.key_variable)
    return stack.enter_context(closing(HostedModel(place.url, place.model, limits, settings, "the command")))


def _evaluate(pipeline: Pipeline, places: dict[str, Place], chosen: Sequence[str]) -> dict[str, Any]:
    from nudgeflow.evaluation.evaluator import SetScoring, open_evaluator
    from nudgeflow.evaluation.outside import score_beside
    from nudgeflow.models.loading import task_model
    from nudgeflow.pipeline.context import evaluation_file
    from nudgeflow.pipeline.models import named_model
    from nudgeflow.sampling.forms import pipeline_form
    from nudgeflow.tracking.registry import Registry

    pipeline.provide_datasets()
    settings, workspace = pipeline.settings, pipeline.workspace
    known = [*SPLITS, *settings.benchmarks]
    if unknown := [name for name in chosen if name not in known]:
        raise InputError(f"--on {unknown[0]}: no such set. {suggest(unknown[0], known)} data.benchmarks adds more.")
    registry = Registry(workspace, settings.tracking.model_name)
    with ExitStack() as stack:
        models, answerers = {}, {}
        for name, place in places.items():
            if isinstance(place, str):
                models[name] = replace(named_model(place, settings.model, registry, stack), name=name)
            else:
                answerers[name] = _answerer(place, settings, stack)
        stack.enter_context(leasing(workspace))
        for stage in ("ingest", "prepare"):
            run_unless_cached(pipeline, pipeline.stage(stage), is_tracked=False)
        rows = _folder_of_rows(pipeline)
        graders = needed_graders(settings, ingested_kinds(pipeline.finished))
        check_sandbox(settings, graders)
        base = task_model(settings, rows)
        progress = stack.enter_context(closing(Progress("evaluate")))
        form = pipeline_form(settings, lambda split: list(read_problems(rows / f"{split}.jsonl")))
        evaluator = stack.enter_context(
            open_evaluator(settings, base, _reward_model(pipeline, graders), progress=progress.update, form=form)
        )
        folder = Path(mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M-"), dir=workspace.state("evaluations")))
        result: dict[str, Any] = {"sets": {}, "notes": [], "answers": str(folder)}
        scorings = {
            name: SetScoring(evaluator, name, list(read_problems(rows / evaluation_file(name))))
            for name in chosen or known
        }
        answers: dict[str, dict[str, Any]] = {name: {} for name in scorings}
        # Files come first, so that one with a row missing is refused before any request is paid for.
        for name, scoring in product(
            sorted(answerers, key=lambda name: isinstance(places[name], Endpoint)), scorings.values()
        ):
            answers[scoring.set_name][name] = answerers[name].answer(scoring.set_name, scoring.problems, scoring.notes)
        for model, scoring in product(models.values(), scorings.values()):
            try:
                scoring.answer(model)
            except CannotAskError as error:
                raise InputError(f"{model.name} cannot be scored on {scoring.set_name}, as {error}.") from error
        for name, scoring in scorings.items():
            scored = score_beside(scoring, list(models.values()), answers[name], next(iter(places)))
            result["sets"][name] = _figures(
                scoring, {model: scored[model] for model in places}, folder / f"{name}.jsonl"
            )
            result["notes"] += scoring.notes
    return result


def _folder_of_rows(pipeline: Pipeline) -> Path:
    if pipeline.settings.distil and not pipeline.find(pipeline.stage("distil")):
        raise InputError(
            "The teacher's rows have not been made for these settings. Run `nudgeflow stage distil` with the same "
            "--set options, which pays only for rows that it has never answered."
        )
    return pipeline.folder("distil" if pipeline.settings.distil else "prepare")


def _reward_model(pipeline: Pipeline, graders: Sequence[str]) -> Path | None:
    """The one that the workspace trains, if that is what scores models."""
    stage = next((each for each in pipeline.stages if each.name == "reward-model"), None)
    if stage is None or pipeline.settings.evaluation.reward_model or "reward-model" not in graders:
        return None
    if not pipeline.find(stage):
        raise InputError("The reward model that scores models is not trained yet. Run `nudgeflow stage reward-model`.")
    return pipeline.folder(stage.name)


def _figures(scoring: "SetScoring", scored: dict[str, list["Result"]], answers: Path) -> dict[str, Any]:
    """The first model is the one that the others are compared with."""
    from nudgeflow.evaluation.breakdown import break_down
    from nudgeflow.evaluation.intervals import paired_difference
    from nudgeflow.evaluation.scores import scores_by_id, summarise

    first = next(iter(scored))
    problems, baseline = {each.id: each for each in scoring.problems}, scores_by_id(scored[first])
    rows = [
        {"model": name, "prompt": problems[row["id"]].prompt, "gold": problems[row["id"]].reference, **row}
        for name, own in scored.items()
        for row in own
    ]
    write_json_lines(answers, rows)
    metric = scoring.metric.name(scoring.problems, (row["score"] for row in rows))
    figures = {}
    for name, own in scored.items():
        gain = None if name == first else paired_difference(scores_by_id(own), baseline)
        figures[name] = {"metric": metric, **summarise(own), **break_down(problems, own), "minus_first": gain}
    return figures


def _print_set(name: str, models: dict[str, Any]) -> None:
    from nudgeflow.evaluation.intervals import format_difference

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

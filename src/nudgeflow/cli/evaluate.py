"""The commands that score without training: models on the workspace's sets, and the responses in a file."""

import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from nudgeflow.cli.options import AT_LEAST_ONE, DETECT, Json, Overrides, ReadingOptions
from nudgeflow.cli.run import run_unless_cached
from nudgeflow.cli.tables import print_table
from nudgeflow.config.loading import apply_override, parse_settings, parse_yaml, suggest
from nudgeflow.config.pipeline import SPLITS
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.settings import Settings
from nudgeflow.data.asking import CannotAskError
from nudgeflow.data.rows import Dataset, Row
from nudgeflow.errors import InputError
from nudgeflow.pipeline.graders import check_sandbox, ingested_kinds, needed_graders
from nudgeflow.pipeline.leases import leasing
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.progress import Progress
from nudgeflow.problem import Problem, read_problems
from nudgeflow.report.formats import score_with_interval
from nudgeflow.rewards.base import Grade, Grader, grader_name
from nudgeflow.rewards.graders import open_grader
from nudgeflow.system.commands import exit_on_sigterm
from nudgeflow.system.files import write_json_lines
from nudgeflow.workspace.datasets import provide_datasets

if TYPE_CHECKING:
    from nudgeflow.evaluation.evaluator import SavedModel, SetScoring

BATCH_ROWS = 256
NAME = "rows"  # of the dataset that a graded file makes up


def evaluate(
    *models: Annotated[str, AT_LEAST_ONE],
    on: Annotated[Sequence[str], Parameter(metavar="SET")] = (),
    overrides: Overrides = (),
    as_json: Json = False,
) -> None:
    """Score any models on the workspace's sets, without training.

    A model is champion, a version's number, base, a folder, or a hub name with
    an optional @REVISION.

    For example:
      nudgeflow evaluate champion 7 ./my-model
      nudgeflow evaluate base Qwen/Qwen3-0.6B --on validation
      nudgeflow evaluate champion --set 'data.benchmarks=[june]' --on june --json

    Args:
        models: The others are compared with the first.
        on: Only this set. May be repeated.
    """
    from nudgeflow.pipeline.models import as_place

    exit_on_sigterm()
    places = {name: as_place(name) for name in models}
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


def _evaluate(pipeline: Pipeline, places: dict[str, str], chosen: Sequence[str]) -> dict[str, Any]:
    from nudgeflow.evaluation.evaluator import SetScoring, open_evaluator
    from nudgeflow.models.loading import task_model
    from nudgeflow.pipeline.context import evaluation_file
    from nudgeflow.pipeline.models import named_model
    from nudgeflow.tracking.registry import Registry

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
            run_unless_cached(pipeline, pipeline.stage(stage), is_tracked=False)
        graders = needed_graders(settings, ingested_kinds(pipeline.finished))
        check_sandbox(settings, graders)
        base = task_model(settings, pipeline.folder("prepare"))
        progress = stack.enter_context(closing(Progress("evaluate")))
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


def _score(scoring: "SetScoring", models: dict[str, "SavedModel"], answers: Path) -> dict[str, Any]:
    """The first model is the one that the others are compared with."""
    from nudgeflow.evaluation.breakdown import break_down
    from nudgeflow.evaluation.intervals import paired_difference
    from nudgeflow.evaluation.scores import scores_by_id, summarise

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
    figures = {}
    for name, model in models.items():
        own = scored[model.name]
        gain = None if model.name == first else paired_difference(scores_by_id(own), baseline)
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


def grade(
    file: Path,
    /,
    *,
    grader: str | None = None,
    overrides: Annotated[Overrides, Parameter(help="Such as rewards.seconds=10. May be repeated.")] = (),
    reading: ReadingOptions = DETECT,
) -> None:
    """Grade the `response` of each row of a file.

    A grader is exact, choice, labels, chrf, json, regex, sql, rubric, math, code,
    reward-model, package.module:function, or a weighted list in YAML.

    For example:
      nudgeflow grade answers.jsonl
      nudgeflow grade queries.csv --grader sql --set rewards.database=shop.sqlite
      nudgeflow grade programs.jsonl --set rewards.seconds=10

    Args:
        file: Problems in any known layout, each with a `response`.
        grader: By default, the golds decide.
    """
    counts: Counter[str] = Counter()
    settings = _grading_settings(grader, overrides)
    rows = Dataset([file], reading.source(), is_maths=settings.is_maths.get(NAME)).rows()
    with open_grader(settings.rewards) as opened:
        while batch := list(islice(rows, BATCH_ROWS)):
            if not counts:
                _check_columns(batch)
            for result in _grade_rows(batch, opened, settings.rewards):
                counts[result.verdict] += 1
                line = {"verdict": result.verdict, "reward": result.reward, "detail": result.detail}
                print(json.dumps(line | ({"parts": result.parts} if result.parts else {})))
            sys.stdout.flush()
    if not counts:
        raise InputError(f"{file} has no rows. Give it one problem a row, each with a `response`.")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()), file=sys.stderr)


def _grading_settings(grader: str | None, overrides: Sequence[str]) -> Settings:
    grader = parse_yaml(grader, "--grader") if grader and grader.startswith("[") else grader
    # Every row gets its line here, so failures are printed and stop nothing.
    rewards: dict[str, Any] = {"max_error_rate": 1, "graders": {NAME: grader} if grader else {}}
    params = {"data": {"train": NAME}, "rewards": rewards}
    for override in overrides:
        if "=" not in override or not override.startswith("rewards."):
            raise InputError(f"--set {override}: write rewards.KEY=VALUE. Grading reads no other settings.")
        apply_override(params, override)
    return parse_settings(params)


def _check_columns(rows: Sequence[Row]) -> None:
    first = rows[0]
    if first.fault and not any(row.layout for row in rows):
        raise InputError(f"{first.place}: {first.fault.reason}: {first.fault.detail}.")
    if not any("response" in row.record for row in rows):
        raise InputError(f"{first.place} has no `response`. Put the text to grade in a column of that name.")


def _grade_rows(rows: Sequence[Row], grader: Grader, settings: RewardSettings) -> list[Grade]:
    faults = [_fault(row, settings) for row in rows]
    usable = [
        (replace(row.problem, dataset=NAME), _response(row))
        for row, fault in zip(rows, faults, strict=True)
        if row.problem and not fault
    ]
    grades = iter(grader.grade([problem for problem, _ in usable], [response for _, response in usable]))
    return [Grade.of("unusable", fault) if fault else next(grades) for fault in faults]


def _fault(row: Row, settings: RewardSettings) -> str | None:
    if row.fault:
        return f"{row.place}: {row.fault.reason}: {row.fault.detail}"
    if row.problem and _lacks_gold(row, replace(row.problem, dataset=NAME), settings):
        return f"{row.place}: no gold: add an answer or tests, or --set rewards.reward_model.name=NAME"
    return None


def _lacks_gold(row: Row, problem: Problem, settings: RewardSettings) -> bool:
    """A row with nothing else has its `response` for a reference, which would earn full marks."""
    grader = grader_name(settings, problem)
    if "chrf" not in grader.split("+"):
        return grader == "reward-model" and not settings.reward_model
    response = _response(row)
    others = json.dumps([cell for name, cell in row.record.items() if name != "response"], default=str)
    stands_elsewhere = any(json.dumps(text) in others for text in (response, response.strip()))
    return problem.reference == response.strip() and not stands_elsewhere


def _response(row: Row) -> str:
    cell = row.record.get("response")
    last = cell[-1] if isinstance(cell, list) and cell else cell  # of a conversation
    is_json = row.problem is not None and isinstance(row.problem.answer, dict | list)
    if isinstance(last, dict) and "content" in last and ("role" in last or not is_json):
        cell = last["content"]
    if is_json and not isinstance(cell, str | None):
        return json.dumps(cell, default=str)
    if isinstance(cell, list | dict):
        raise InputError(f"{row.place}: `response` must be text. Give each response a row of its own.")
    return "" if cell is None else str(cell)

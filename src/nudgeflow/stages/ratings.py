"""Reads the collected answers: those to learn from, each version's live rating, and each canary's trial."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.data.corpus import Corpus
from nudgeflow.data.identity import bare_id, known_ids, problem_id
from nudgeflow.data.overlap import EvaluationSet, Prompts
from nudgeflow.feedback.dataset import read_answers, read_erased
from nudgeflow.feedback.records import ERASED, LIVE, RATED, TRIALS, Answer, trials_of
from nudgeflow.pipeline.context import Context
from nudgeflow.problem import Problem
from nudgeflow.system.files import write_json, write_json_lines
from nudgeflow.workspace.datasets import dataset_digest, track_dataset

BATCH_ROWS = 2000


def run(context: Context) -> dict[str, Any]:
    workspace, name = context.workspace, str(context.settings.feedback.dataset)
    folder = workspace.dataset(name)
    with workspace.lock(f"add-{name}"):
        if {name: dataset_digest(workspace, name)} != context.key_inputs["datasets"]:
            raise RuntimeError("A dataset changed while it was being read.")
        write_json(context.output / ERASED, read_erased(folder))
        dvc_hash = track_dataset(workspace, name)
        rated = [each for each in read_answers(folder) if each.rating is not None]
    problems = [_problem(each, name) for each in rated]
    held_out = _held_out(context, problems)
    rows = [
        _row(answer, problem) for answer, problem in zip(rated, problems, strict=True) if problem.id not in held_out
    ]
    write_json_lines(context.output / RATED, rows)
    write_json(context.output / TRIALS, trials_of(rated))
    write_json(context.output / LIVE, _by_version(rated))
    if left_out := len(rated) - len(rows):
        context.notes.append(f"{left_out:,} rated answers are not learnt from, as their prompts are in a scored set.")
    dataset = {"name": name, "dvc_hash": dvc_hash, "uri": f"data/{name}", "revision": None}
    return {"datasets": [dataset], "rated": len(rated), "overlap": left_out}


def _problem(answer: Answer, dataset: str) -> Problem:
    return Problem(problem_id(answer.messages), answer.messages, "dialogue", dataset=dataset)


def _row(answer: Answer, problem: Problem) -> dict[str, Any]:
    fields = {"id", "version", "messages", "tools", "answer", "is_whole", "score", "correction"}
    return answer.model_dump(include=fields) | {"prompts": sorted({problem.id, bare_id(problem)})}


def _held_out(context: Context, asked: Sequence[Problem]) -> set[str]:
    """The ids of the prompts that repeat or reword a row on which models are scored."""
    scored = [row for name in (*SPLITS, *context.settings.benchmarks) for row in context.evaluation_set(name)]
    asked, by_dataset = list({each.id: each for each in asked}.values()), defaultdict(list)
    for row in (*scored, *context.problems("train"), *asked):
        by_dataset[row.dataset].append(row)
    corpora = {name: Corpus(partial(iter, rows)) for name, rows in by_dataset.items()}
    index, known = EvaluationSet(scored, context.settings.data.near_duplicate_threshold, corpora), known_ids(scored)
    found = {each.id for each in asked if bare_id(each) in known}
    for start in range(0, len(asked), BATCH_ROWS):
        batch = asked[start : start + BATCH_ROWS]
        found.update(batch[row].id for row in index.matches(Prompts(batch, corpora)))
    return found


def _by_version(rated: Sequence[Answer]) -> dict[int, dict[str, float]]:
    scores = defaultdict(list)
    for answer in rated:
        if answer.version and answer.rating is not None:
            scores[answer.version].append(answer.rating)
    return {version: {"score": fmean(each), "ratings": len(each)} for version, each in sorted(scores.items())}

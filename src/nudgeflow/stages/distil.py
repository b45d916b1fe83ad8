"""Has a teacher answer the rows that have no target, and writes the splits that all later stages read."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from statistics import fmean
from typing import Any

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.data.ingest import ProblemWriter
from nudgeflow.distillation.answers import TeacherAnswers
from nudgeflow.distillation.labelling import Labeller, can_be_checked, can_be_scored, rewards_of
from nudgeflow.distillation.teachers import open_teacher
from nudgeflow.errors import InputError
from nudgeflow.evaluation.outside import Answer
from nudgeflow.evaluation.sets import HOLDOUT, in_fixed_order
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.stage import PAID_ANSWERS, teacher_journal
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader
from nudgeflow.rewards.graders import open_grader

TRIAL_ROWS = 100  # the teacher is scored on so many of validation, and tried on so many of the others

Splits = dict[str, list[Problem]]


def run(context: Context) -> dict[str, Any]:
    settings, distil = context.settings, context.settings.distil
    assert distil
    splits = {name: context.problems(name) for name in ("train", "sft", *SPLITS)}
    # Real golds are preferred: if holdout has enough for the gate, the teacher's count only in training.
    scorable = {name: _scorable(context, splits[name]) for name in SPLITS}
    has_golds = len(scorable[HOLDOUT]) >= settings.gate.min_problems
    splits |= {name: rows for name, rows in scorable.items() if has_golds and rows}
    scored = {row.id for own in scorable.values() for row in own}
    rows = [row for name in (HOLDOUT, "validation") for row in splits[name] if row.id not in scored]
    rows += in_fixed_order(row for row in splits["train"] if not row.has_target)
    rows = [row for row in rows if not row.tools]

    journal = teacher_journal(context.workspace, context.entry.key)
    identity = [distil.url, distil.model] if distil.url else context.key_inputs["models"]
    with closing(open_teacher(settings)) as teacher, open_grader(settings.rewards) as grader:
        answers = TeacherAnswers(teacher, identity, settings, journal)
        score = _score_teacher(context, answers, grader, splits["validation"]) if rows else None
        _try_first_rows(context, answers, Labeller(settings, grader, splits["sft"]), rows)
        answered = _ask(context, answers, rows, "answers")
        labeller = Labeller(settings, grader, splits["sft"])
        labelled = labeller.label([row for row, _ in answered], [answer for _, answer in answered])
    labeller.left_out.update(["beyond distil.budget_tokens"] * (len(rows) - len(answered)))
    left_out = labeller.describe_left_out()
    if rows:
        context.notes.append(
            f"The teacher labelled {len(labelled):,} of {len(rows):,} rows, for {answers.spent:,} tokens."
            + (f" Left out: {left_out}." if left_out else "")
        )
    sizes = _write(context, splits, labelled)
    shutil.copyfile(journal, context.output / PAID_ANSWERS)
    teacher_facts = {"model": distil.model, "url": distil.url, "score": score, "rows": len(labelled)}
    return sizes | {"teacher": teacher_facts, "tokens": answers.spent}


def _scorable(context: Context, rows: Sequence[Problem]) -> list[Problem]:
    rewards = context.settings.evaluation_rewards
    return [row for row in rows if can_be_scored(row, rewards)]


def _ask(context: Context, answers: TeacherAnswers, rows: Sequence[Problem], part: str) -> list[tuple[Problem, Answer]]:
    given = answers.of(rows, lambda done, total: context.progress.update(done, total, {}, part))
    return [(row, answer) for row, answer in zip(rows, given, strict=True) if answer]


def _score_teacher(
    context: Context, answers: TeacherAnswers, grader: Grader, validation: Sequence[Problem]
) -> float | None:
    rewards = context.settings.rewards
    rows = [row for row in in_fixed_order(validation) if can_be_checked(row, rewards) and not row.tools]
    if not (answered := _ask(context, answers, rows[:TRIAL_ROWS], "on validation")):
        return None
    tried, given = [row for row, _ in answered], [answer for _, answer in answered]
    if not (score := fmean(rewards_of(tried, given, grader))):
        raise InputError(f"The teacher got none of {len(tried)} rows of validation right. {_advice(given[0])}")
    context.notes.append(f"The teacher scores {score:.1%} on {len(tried)} rows of validation.")
    print(context.notes[-1], file=sys.stderr)
    return score


def _try_first_rows(context: Context, answers: TeacherAnswers, labeller: Labeller, rows: Sequence[Problem]) -> None:
    """Says what the rest will cost, and stops if that would buy nothing."""
    assert context.settings.distil
    budget = context.settings.distil.budget_tokens
    answered = _ask(context, answers, rows[:TRIAL_ROWS], "trial")
    if not (rest := answers.count_unanswered(rows)):
        return
    if not answered:
        raise InputError(f"distil.budget_tokens is {budget:,}, which may not cover the next answer. Raise it.")
    tried, given = [row for row, _ in answered], [answer for _, answer in answered]
    if not (kept := len(labeller.label(tried, given))):
        raise InputError(f"No answer of the teacher is usable: {labeller.describe_left_out()}. {_advice(given[0])}")
    cost = round(rest * fmean(answer.tokens for answer in given))
    print(
        f"{kept} of the teacher's first {len(tried)} answers are kept. The other {rest:,} rows should cost {cost:,} "
        f"tokens, and distil.budget_tokens has {budget - answers.spent:,} left.",
        file=sys.stderr,
    )


def _advice(answer: Answer) -> str:
    return (
        f"One ended {answer.withheld or answer.text[-200:]!r}. Tell it the form in distil.system_prompt, raise "
        "evaluation.max_new_tokens, or choose another teacher."
    )


def _write(context: Context, splits: Splits, labelled: Mapping[str, Problem]) -> dict[str, int]:
    """A row that is still without a gold is left out, as nothing could grade an answer to it."""
    made = {name: [labelled.get(row.id, row) for row in splits[name]] for name in ("train", *SPLITS)}
    made["sft"] = [*splits["sft"], *(row for row in made["train"] if row.model_labelled)]
    sizes = {}
    for name, rows in made.items():
        with ProblemWriter(context.output / f"{name}.jsonl") as file:
            for row in rows if name == "sft" else _scorable(context, rows):
                file.add(row)
        if not file.rows and (name != "sft" or not context.settings.rl.phases):
            cause = context.notes[-1] if context.notes else "The teacher is not asked rows that have tools."
            raise InputError(f"No row is left for {name}. {cause} Change what that names, or add labelled rows.")
        sizes[name] = file.rows
    if context.settings.data.benchmarks:
        shutil.copytree(context.prepared / "benchmarks", context.output / "benchmarks")
    return sizes

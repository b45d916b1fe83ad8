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

TRIAL_ROWS = 100  # of validation, on which the teacher is scored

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
        score = _try_teacher(context, answers, grader, splits["validation"], rows) if rows else None
        answered = _ask(context, answers, rows, "answers")
        labeller = Labeller(settings, grader, splits["sft"])
        labelled = labeller.label([row for row, _ in answered], [answer for _, answer in answered])
    labeller.left_out.update(["beyond distil.budget_tokens"] * (len(rows) - len(answered)))
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in labeller.left_out.items())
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


def _try_teacher(
    context: Context, answers: TeacherAnswers, grader: Grader, validation: Sequence[Problem], rows: Sequence[Problem]
) -> float | None:
    """Says how well it does and what the rest will cost, before that is spent. Returns its score, if it has one."""
    settings, distil = context.settings, context.settings.distil
    assert distil
    checkable = [row for row in in_fixed_order(validation) if can_be_checked(row, settings.rewards) and not row.tools]
    if not (answered := _ask(context, answers, (checkable or rows)[:TRIAL_ROWS], "trial")):
        raise InputError(f"distil.budget_tokens is {distil.budget_tokens:,}, which may not cover one answer. Raise it.")
    tried, given = map(list, zip(*answered, strict=True))
    score = fmean(rewards_of(tried, given, grader)) if checkable else None
    if score == 0:
        example = given[0].withheld or given[0].text[-200:]
        raise InputError(
            f"The teacher got none of {len(tried)} rows of validation right. One answer ended {example!r}. Tell it the "
            "form in distil.system_prompt, raise evaluation.max_new_tokens, or choose another teacher."
        )
    count = answers.count_unanswered(rows)
    told = "Validation has no golds to score the teacher on."
    if score is not None:
        told = f"The teacher scores {score:.1%} on {len(tried)} rows of validation."
    context.notes.append(told)
    cost, left = round(count * fmean(each.tokens for each in given)), distil.budget_tokens - answers.spent
    print(f"{told} The other {count:,} rows should cost {cost:,} tokens, and {left:,} are left.", file=sys.stderr)
    return score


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

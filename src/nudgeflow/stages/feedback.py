"""Trains the last stage's model on the ratings and corrections that are new to it."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from nudgeflow.algorithms.ratings import Rated
from nudgeflow.feedback.records import LEARNT, RATED, assistant_turn
from nudgeflow.pipeline.context import Context
from nudgeflow.problem import Problem
from nudgeflow.sampling.forms import pipeline_form
from nudgeflow.stages.sft import training_job
from nudgeflow.system.files import digest_value, read_json_lines, write_json
from nudgeflow.tracking.version_rows import Learnt, learnt_ratings
from nudgeflow.training import PhaseInputs
from nudgeflow.training.feedback import Lessons, train_feedback
from nudgeflow.training.ranks import on_ranks


def run(context: Context) -> dict[str, Any]:
    settings, rows = context.settings, read_json_lines(context.inputs["ratings"].folder / RATED)
    learnt = learnt_ratings(context.trained("start"))
    new = {row["id"]: row for row in rows if learnt.get(row["id"]) != _as_learnt(row)}
    if not new:
        context.notes.append("No rating is new, so there was no feedback to learn from.")
        return {"skipped": True}
    labelled = [Rated.labelled(row) for row in context.problems("sft") if row.solution or row.reply]
    lessons = Lessons(
        new=list(map(_rated, new.values())),
        old=[*(_rated(row) for row in rows if row["id"] not in new), *labelled],
        form=pipeline_form(settings, context.problems),
        max_prompt_tokens=settings.data.max_prompt_tokens,
        max_new_tokens=settings.evaluation.max_new_tokens,
    )
    earlier = [context.trained(name) for name in context.stage.inputs if name.partition(":")[0] in ("sft", "rl")]
    inputs = PhaseInputs(start=next(filter(None, reversed(earlier)), None))
    train = partial(train_feedback, settings=settings.feedback.with_rate(settings.sft), lessons=lessons, inputs=inputs)
    totals = on_ranks(train, training_job(context))
    left_out = totals.pop("left_out")
    for reason, count in Counter(left_out.values()).items():
        context.notes.append(f"{count:,} of the {len(new):,} new ratings are left out, as {reason}.")
    new = {key: row for key, row in new.items() if key not in left_out}  # they stay new until they can be learnt
    write_json(context.output / LEARNT, learnt | {key: _as_learnt(row) for key, row in new.items()})
    versions = Counter(row["version"] for row in new.values())
    taught_by = [{"version": version, "ratings": count} for version, count in versions.items()]
    return totals | {"new_ratings": len(new), "taught_by": taught_by}


def _as_learnt(row: Mapping[str, Any]) -> Learnt:
    return {"feedback": digest_value([row["score"], row["correction"]])[:8], "prompts": row["prompts"]}


def _rated(row: Mapping[str, Any]) -> Rated:
    problem = Problem(row["id"], row["messages"], "dialogue", tools=row["tools"])
    if row["correction"] is None:
        return Rated(problem, row["answer"], row["score"], is_whole=row["is_whole"])
    return Rated(problem, row["answer"], correction=assistant_turn(row["correction"]), is_whole=row["is_whole"])

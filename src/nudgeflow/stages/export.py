"""Chooses the training stage whose weights ship, and writes them as a plain Hugging Face folder."""

import hashlib
from pathlib import Path
from typing import Any

from nudgeflow.evaluation.shipping import choose_stage, describe_choice
from nudgeflow.pipeline.context import Context
from nudgeflow.stages.contest import Contest, trained_models
from nudgeflow.stages.evaluation_grader import evaluation_grader
from nudgeflow.stages.scored_problems import scored_problems
from nudgeflow.training import export_model


def run(context: Context) -> dict[str, Any]:
    candidates, dtype = trained_models(context), context.settings.export.dtype
    choice: dict[str, Any] = {"shipped": candidates[-1].name}
    if len(candidates) > 1:
        with evaluation_grader(context)() as grader:
            contest = Contest(context, grader, "validation", scored_problems(context, "validation"))
            choice = choose_stage(contest.score(candidates, incumbent=candidates[0].name))
        context.notes += [describe_choice(choice), *contest.outage_notes]
    export_model(context.settings.model, context.inputs[choice["shipped"]].folder / "model", context.output, dtype)
    return {"weights_sha256": _weights_sha256(context.output), "precision": dtype, **choice}


def _weights_sha256(folder: Path) -> str:
    """The same as `cat *.safetensors | sha256sum`."""
    digest = hashlib.sha256()
    for shard in sorted(folder.glob("*.safetensors")):
        with shard.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()

"""Chooses the training stage whose weights ship, and writes them as a plain Hugging Face folder."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from nudgeflow.evaluation.contest import Contest
from nudgeflow.evaluation.examiner import Contestant, Examiner
from nudgeflow.evaluation.shipping import choose_stage, describe_choice
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.libraries import MODELLING
from nudgeflow.rewards.graders import open_grader
from nudgeflow.sampling import offline
from nudgeflow.training import export_model


def run(context: Context) -> dict[str, Any]:
    candidates, dtype = trained_models(context), context.settings.export.dtype
    choice: dict[str, Any] = {"shipped": candidates[-1].name}
    if len(candidates) > 1:
        with open_examiner(context) as examiner:
            contest = Contest(examiner, "validation", context.evaluation_set("validation"))
            choice = choose_stage(contest.score(candidates, incumbent=candidates[0].name))
        context.notes += [describe_choice(choice), *contest.notes]
    export_model(context.settings.model, context.inputs[choice["shipped"]].folder / "model", context.output, dtype)
    return {"weights_sha256": _weights_sha256(context.output), "precision": dtype, **choice}


def trained_models(context: Context) -> list[Contestant]:
    """The models of SFT and the RL phases among the stage's inputs, in the order that they were trained."""
    return [
        Contestant(name, context.inputs[name].manifest.digest("model"), partial(folder.joinpath, "model"))
        for name in context.stage.inputs
        if name.partition(":")[0] in ("sft", "rl") and (folder := context.trained(name))
    ]


@contextmanager
def open_examiner(context: Context) -> Iterator[Examiner]:
    """`evaluate` opens the same, and so finds the answers that this stage stored."""
    settings, read, libraries = context.settings, context.ingredients["settings"], context.ingredients["libraries"]
    identity = [
        read["model"],
        read["compute"],
        code_digest(offline.__name__),
        *map(libraries.get, (*MODELLING, "vllm")),
    ]
    with open_grader(settings.evaluation_rewards, context.evaluation_reward_model) as grader:
        yield Examiner(settings, grader, context.progress.update, context.workspace.state("answers"), identity)


def _weights_sha256(folder: Path) -> str:
    """The same as `cat *.safetensors | sha256sum`."""
    digest = hashlib.sha256()
    for shard in sorted(folder.glob("*.safetensors")):
        with shard.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()

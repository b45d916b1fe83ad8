"""What the stages that score models, `export` and `evaluate`, take from their context."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from nudgeflow.evaluation.examiner import Contestant, Examiner, examining
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.libraries import MODELLING
from nudgeflow.pipeline.task_model import task_model
from nudgeflow.sampling import offline


def trained_models(context: Context) -> list[Contestant]:
    """The models of SFT and the RL phases among the stage's inputs, in the order that they were trained."""
    return [
        Contestant(name, context.inputs[name].manifest.digest("model"), partial(folder.joinpath, "model"))
        for name in context.stage.inputs
        if name.partition(":")[0] in ("sft", "rl") and (folder := context.trained(name))
    ]


@contextmanager
def open_examiner(context: Context) -> Iterator[Examiner]:
    """Its store is shared, so that `evaluate` finds the answers of `export`, and of earlier runs."""
    settings, read, libraries = context.settings, context.ingredients["settings"], context.ingredients["libraries"]
    identity = [
        read["model"],
        read["compute"],
        context.ingredients.get("masked"),
        code_digest(offline.__name__),
        *map(libraries.get, (*MODELLING, "vllm")),
    ]
    base, store = task_model(settings, context.inputs["prepare"].folder), context.workspace.state("answers")
    options = {"progress": context.progress.update, "store": store, "identity": identity}
    with examining(settings, base, context.evaluation_reward_model, **options) as examiner:
        yield examiner

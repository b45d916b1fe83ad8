"""Trains the reference model on the worked solutions."""

from functools import partial
from typing import Any

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.loading import model_at
from nudgeflow.pipeline.context import Context
from nudgeflow.system.errors import InputError
from nudgeflow.training import Job, train_sft
from nudgeflow.training.ranks import on_ranks


def run(context: Context) -> dict[str, Any]:
    assert context.settings.sft  # otherwise the graph has no such stage
    if problems := context.problems("sft"):
        weights = context.settings.data.weights
        train = partial(train_sft, settings=context.settings.sft, problems=problems, weights=weights)
        return on_ranks(train, training_job(context))
    if not context.settings.rl.phases:
        raise InputError("No row has a worked solution and rl.phases is empty. Set data.sft, or add a phase.")
    context.notes.append("SFT was skipped, as no row has a worked solution. data.sft can name a dataset that has them.")
    return {"skipped": True}


def starting_model(context: Context) -> ModelSettings:
    model = context.settings.model
    return model_at(model, context.start_model).model_copy(update={"lora": model.lora})


def training_job(context: Context) -> Job:
    return Job(
        model=starting_model(context),
        compute=context.settings.compute,
        output=context.output,
        seed=context.settings.seed,
        checkpoints=context.checkpoints,
        report=context.report,
    )

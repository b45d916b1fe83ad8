"""Trains the reference model on the worked solutions."""

from typing import Any

from nudgeflow.errors import InputError
from nudgeflow.stages.context import Context
from nudgeflow.training import Job, train_sft


def run(context: Context) -> dict[str, Any]:
    assert context.settings.sft  # otherwise the graph has no such stage
    if problems := context.problems("sft"):
        return train_sft(training_job(context), context.settings.sft, problems)
    if not context.settings.rl.schedule:
        raise InputError("No row has a worked solution and rl.phases is empty. Set data.sft, or add a phase.")
    context.notes.append("SFT was skipped, as no row has a worked solution. data.sft can name a dataset that has them.")
    return {"skipped": True}


def training_job(context: Context) -> Job:
    return Job(
        model=context.settings.model,
        compute=context.settings.compute,
        output=context.output,
        seed=context.settings.seed,
        checkpoints=context.checkpoints,
        report=context.report,
    )

"""Chooses the training stage whose weights ship, and writes them as a Hugging Face folder with its task record."""

from typing import Any

from nudgeflow.config.task_record import TaskRecord
from nudgeflow.data.asking import describe_task
from nudgeflow.envs.opening import open_task
from nudgeflow.evaluation.evaluator import SetScoring
from nudgeflow.evaluation.scores import choose_stage, describe_choice
from nudgeflow.models.loading import export_precision, model_at
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.models import stage_evaluator, trained_models
from nudgeflow.training.export import export_model, weights_sha256


def run(context: Context) -> dict[str, Any]:
    candidates, model = trained_models(context), context.settings.model
    choice: dict[str, Any] = {"shipped": candidates[-1].name}
    if len(candidates) > 1:
        with stage_evaluator(context) as evaluator:
            scoring = SetScoring(evaluator, "validation", context.evaluation_set("validation"))
            choice = choose_stage(scoring.score(candidates, incumbent=candidates[0].name))
        context.notes += [describe_choice(choice), *scoring.notes]
    source = context.inputs[choice["shipped"]].folder / "model"
    dtype = export_precision(model_at(model, source), context.settings.export.dtype)
    export_model(model, source, context.output, dtype)
    _task_record(context).write(context.output)
    return {"weights_sha256": weights_sha256(context.output), "precision": dtype, **choice}


def _task_record(context: Context) -> TaskRecord:
    settings, task = context.settings, TaskRecord.of(context.settings)
    if settings.gym:
        return task
    with open_task(settings.environment, settings.rewards) as opened:
        task = task.model_copy(update={"tools": opened.toolbox.schemas if opened.toolbox else []})
    splits = [*["sft"] * bool(settings.sft), *["train"] * bool(settings.rl.phases)]
    return describe_task(task, [row for split in splits for row in context.problems(split)])

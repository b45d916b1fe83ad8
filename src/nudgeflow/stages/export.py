"""Chooses the training stage whose weights ship, and writes them as a Hugging Face folder with its task record."""

from typing import Any

from nudgeflow.config.task_record import TaskRecord
from nudgeflow.data.asking import describe_task
from nudgeflow.envs.opening import open_task
from nudgeflow.evaluation.calibration import fit_calibration
from nudgeflow.evaluation.evaluator import SavedModel, SetScoring
from nudgeflow.evaluation.scores import choose_stage, confidences_and_scores, describe_choice
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import export_precision, model_at
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.models import stage_evaluator, trained_models
from nudgeflow.sampling.forms import pipeline_form
from nudgeflow.sampling.grammars import can_hold, with_grammars
from nudgeflow.system.links import share_weights
from nudgeflow.training.export import export_model, weights_sha256


def run(context: Context) -> dict[str, Any]:
    candidates, model = _candidates(context), context.settings.model
    choice: dict[str, Any] = {"shipped": candidates[-1].name}
    form, results = pipeline_form(context.settings, context.problems), {}
    if len(candidates) > 1 or (form and form.classifies):
        with stage_evaluator(context, form) as evaluator:
            scoring = SetScoring(evaluator, "validation", context.evaluation_set("validation"))
            results = scoring.score(candidates, incumbent=candidates[0].name)
        context.notes += scoring.notes
    if len(candidates) > 1:
        choice = choose_stage(results)
        context.notes.append(describe_choice(choice))
    context.inputs[choice["shipped"]].verify()
    source = context.inputs[choice["shipped"]].folder / "model"
    dtype = export_precision(model_at(model, source), context.settings.export.dtype)
    export_model(model, source, context.output, dtype)
    share_weights(source, context.output)
    task = _task_record(context)
    if form and can_hold(chat := Chat(model_at(model, context.output), as_served=True)):
        # A stage's model has no calibration, so its confidences are its own probabilities.
        calibration = fit_calibration(*confidences_and_scores(results.get(choice["shipped"], [])))
        task = task.model_copy(update={"form": with_grammars(form, chat), "calibration": calibration})
    if task.abstain_below and not (task.form and task.form.classifies):
        context.notes.append("The model never abstains: evaluation.abstain_below is for models held to labels.")
    task.write(context.output)
    return {"weights_sha256": weights_sha256(context.output), "precision": dtype, **choice}


def _candidates(context: Context) -> list[SavedModel]:
    """Only a canary may be able to show the gain of feedback, so its model ships unless it continues RL's."""
    if trained := trained_models(context):
        follows_rl = context.settings.export.ship == "best" and any(each.name.startswith("rl:") for each in trained)
        return trained[-1:] if trained[-1].name == "feedback" and not follows_rl else trained
    start = context.inputs["start"]  # nothing was new to it
    return [SavedModel("start", start.manifest.digest("model"), lambda: start.folder / "model")]


def _task_record(context: Context) -> TaskRecord:
    settings, task = context.settings, TaskRecord.of(context.settings)
    if settings.gym:
        return task
    with open_task(settings.environment, settings.rewards) as opened:
        task = task.model_copy(update={"tools": opened.toolbox.schemas if opened.toolbox else []})
    splits = [*["sft"] * bool(settings.sft), *["train"] * bool(settings.rl.phases)]
    return describe_task(task, [row for split in splits for row in context.problems(split)])

"""Trains on the worked solutions: the reference model as `sft`, and a separate start for RL as `warm-start`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.config.training import SftSettings
from nudgeflow.envs.opening import open_task
from nudgeflow.errors import InputError
from nudgeflow.models.loading import model_at, task_model
from nudgeflow.pipeline.context import Context
from nudgeflow.problem import Problem
from nudgeflow.rewards.graders import PerBatchGrader, open_grader
from nudgeflow.rewards.metric import MEAN_REWARD, Metric
from nudgeflow.sampling.forms import taught_form
from nudgeflow.system.files import read_json
from nudgeflow.training import Job, PhaseInputs, train_sft
from nudgeflow.training.ranks import on_ranks
from nudgeflow.training.sft import label_names, mix_with_old_rows


def run(context: Context) -> dict[str, Any]:
    settings, inputs = context.settings, PhaseInputs()
    sft = settings.rl.warm_start if context.stage.name == "warm-start" else settings.sft
    assert sft  # otherwise the graph has no such stage
    if not (problems := context.problems("sft")):
        return _skip(context)
    if context.is_up_to_date:
        context.notes.append("SFT was skipped, as no labelled row is new.")
        return {"skipped": True}
    form = taught_form(settings, problems) if sft.is_scored else None
    problems += label_names(problems) if sft.label_names else []
    if (start := context.trained("start")) and (new := set(read_json(start / "new.json"))):
        problems, sft = mix_with_old_rows(problems, new, sft, settings.seed)
    if sft.validate_every:
        metric = Metric.of(settings.evaluation, settings.evaluation_rewards) if sft.is_scored else MEAN_REWARD
        inputs = PhaseInputs(validation=context.problems("validation"), metric=metric, form=form)
    train = partial(_train, settings, sft, problems, inputs, context.evaluation_reward_model)
    totals = on_ranks(train, training_job(context))
    context.notes += _notes(totals, sft)
    return totals


def _skip(context: Context) -> dict[str, Any]:
    if not context.settings.rl.phases:
        raise InputError("No row has a worked solution and rl.phases is empty. Set data.sft, or add a phase.")
    context.notes.append("SFT was skipped, as no row has a worked solution. data.sft can name a dataset that has them.")
    return {"skipped": True}


def _train(
    settings: Settings,
    sft: SftSettings,
    problems: list[Problem],
    inputs: PhaseInputs,
    reward_model: Path | None,
    job: Job,
) -> dict[str, Any]:
    """What each rank runs, with graders and tools of its own."""
    with (
        open_grader(settings.evaluation_rewards, reward_model) as grader,
        open_task(settings.environment, settings.rewards) as task,
    ):
        env = task.envs(PerBatchGrader(grader, "answers on validation"), scoring=True)
        inputs = replace(inputs, validation=task.demonstrations(inputs.validation), validation_env=env)
        return train_sft(job, sft, task.demonstrations(problems), settings.data.weights, inputs)


def _notes(totals: dict[str, Any], sft: SftSettings) -> Iterator[str]:
    if overlong := totals.get("overlong_rows"):
        yield f"SFT left out a row {overlong:,} times, as it is longer than the model's context."
    if (kept := totals.get("validation", {}).get("kept_step", totals["steps"])) < totals["steps"]:
        yield f"SFT kept the weights of step {kept} of {totals['steps']}, whose {sft.select_by} on validation was best."


def starting_model(context: Context) -> ModelSettings:
    model = task_model(context.settings, context.prepared)
    return model_at(model, context.start_model).model_copy(update={"lora": model.lora})


def training_job(context: Context) -> Job:
    return Job(
        model=starting_model(context),
        compute=context.settings.compute,
        output=context.output,
        seed=context.settings.seed,
        checkpoints=context.checkpoints,
        rendezvous_folder=context.workspace.state("hosts"),
        grace_seconds=context.settings.executor.grace_seconds,
        report=context.report,
    )

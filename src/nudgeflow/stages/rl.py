"""Runs one phase of the RL schedule."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nudgeflow.config.environment import Environment
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.training import Phase
from nudgeflow.envs.opening import open_task
from nudgeflow.models.world import World
from nudgeflow.pipeline.context import Context
from nudgeflow.rewards.graders import PerBatchGrader, Router, open_grader
from nudgeflow.rewards.metric import Metric
from nudgeflow.sampling.forms import pipeline_form
from nudgeflow.stages.sft import training_job
from nudgeflow.training import Job, PhaseInputs, train_rl
from nudgeflow.training.ranks import on_ranks


def run(context: Context) -> dict[str, Any]:
    if context.is_up_to_date:
        context.notes.append("RL was skipped, as no row is new.")
        return {"skipped": True}
    settings = context.settings
    phase = next(phase for phase in settings.rl.phases if context.stage.name == f"rl:{phase.name}")
    train = partial(
        _train,
        environment=settings.environment,
        rewards=settings.rewards,
        reward_model=context.trained("reward-model"),
        open_evaluation_grader=partial(open_grader, settings.evaluation_rewards, context.evaluation_reward_model),
        phase=phase,
        problems=context.problems("train"),
        inputs=_inputs(context, phase),
    )
    # Its timings stay in the result, which no key hashes.
    totals = on_ranks(train, replace(training_job(context), seed=context.stage.settings["seed"]))
    if left_out := totals.get("ungraded_rollouts"):
        context.notes.append(
            f"{context.stage.name} left out {left_out} of its {totals['rollouts']} rollouts, "
            + ("as they were truncated or" if phase.truncated == "mask" else "as they")
            + " could not be graded, for an outage or for want of a gold."
        )
    context.run.attach(context.output / "rollouts.jsonl")
    return totals


def _inputs(context: Context, phase: Phase) -> PhaseInputs:
    reference = context.trained("sft")
    start = context.trained("warm-start") or (reference if context.settings.rl.start == "sft" else None)
    if previous := next((name for name in context.stage.inputs if name.startswith("rl:")), None):
        start = context.trained(previous)
    return PhaseInputs(
        start=start,
        reference=reference,
        demonstrations=context.problems("sft") if phase.needs("demonstrations") else [],
        validation=context.problems("validation") if phase.validate_every else [],
        weights=context.settings.data.weights,
        metric=Metric.of(context.settings.evaluation, context.settings.evaluation_rewards),
        form=pipeline_form(context.settings, context.problems) if phase.validate_every else None,
    )


def _train(
    job: Job,
    environment: Environment | None,
    rewards: RewardSettings,
    reward_model: Path | None,
    open_evaluation_grader: Callable[[], AbstractContextManager[Router]],
    inputs: PhaseInputs,
    phase: Phase,
    **arguments: Any,
) -> dict[str, Any]:
    """What each rank runs, with graders of its own."""
    with (
        open_grader(rewards, reward_model) as grader,
        open_evaluation_grader() as scorer,
        open_task(environment, rewards) as task,
    ):
        # Answers may come to be graded a few at a time, and the first few must not be taken for the whole batch.
        grader.min_sample = max(grader.min_sample, phase.prompts_per_step * phase.group_size // job.compute.ranks)
        inputs = replace(inputs, validation_grader=PerBatchGrader(scorer, "answers on validation"))
        if environment:
            envs = (
                task.envs(grader, scoring=False),
                task.envs(PerBatchGrader(scorer, "answers on validation"), scoring=True),
            )
            inputs = replace(
                inputs, env=envs[0], validation_env=envs[1], demonstrations=task.demonstrations(inputs.demonstrations)
            )
        totals = train_rl(job, phase, grader=None if environment else grader, inputs=inputs, **arguments)
    return totals | {"verdicts": dict(sum(World.current().gather(grader.counts), Counter()))}

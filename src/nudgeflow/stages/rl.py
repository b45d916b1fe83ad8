"""Runs one phase of the RL schedule."""

from typing import Any

from nudgeflow.rewards.graders import open_grader
from nudgeflow.stages.context import Context
from nudgeflow.stages.sft import training_job
from nudgeflow.training import train_rl


def run(context: Context) -> dict[str, Any]:
    settings = context.settings
    phase = next(phase for phase in settings.rl.schedule if context.stage.name == f"rl:{phase.name}")
    reference = context.trained("sft")
    start = reference if settings.rl.start == "sft" else None
    if previous := next((name for name in context.stage.inputs if name.startswith("rl:")), None):
        start = context.trained(previous)
    with open_grader(settings.rewards, context.trained("reward-model")) as grader:
        totals = train_rl(
            training_job(context),
            phase,
            context.problems("train"),
            grader,
            start=start,
            reference=reference,
            demonstrations=context.problems("sft"),
            weights=settings.data.weights,
        )
    context.run.attach(context.output / "rollouts.jsonl")
    return totals

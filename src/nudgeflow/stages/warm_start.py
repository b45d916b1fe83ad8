"""Trains the model that RL starts from, where that is not the reference."""

from typing import Any

from nudgeflow.pipeline.context import Context
from nudgeflow.stages.sft import run_with


def run(context: Context) -> dict[str, Any]:
    assert context.settings.rl.warm_start  # otherwise the graph has no such stage
    return run_with(context, context.settings.rl.warm_start)

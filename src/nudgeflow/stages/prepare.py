"""Deduplicates and splits the data, and removes from training whatever is evaluated on."""

from contextlib import closing
from typing import Any

from nudgeflow.config.environment import GymEnvironment
from nudgeflow.data.demonstrations.ingest import prepare_episodes
from nudgeflow.data.prepare import REMOVALS, describe_removals, prepare
from nudgeflow.envs.gym import action_shape, image_of, instruction_of, make_environment
from nudgeflow.errors import InputError
from nudgeflow.models.chat import prompt_token_counter
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.kept_splits import KEPT_SPLITS, read_kept_splits


def run(context: Context) -> dict[str, Any]:
    if gym := context.settings.gym:
        return _prepare_episodes(context, gym)
    count_tokens = prompt_token_counter(context.settings.model)
    kept = read_kept_splits(context.workspace)
    counts = prepare(context.settings.data, context.inputs["ingest"].folder, context.output, count_tokens, kept)
    context.run.attach(context.output / "rejects.jsonl")
    context.run.attach(context.output / REMOVALS)
    if kept:
        context.notes.append(f"Rows keep the splits that {KEPT_SPLITS} records. Commit it, so that clones split alike.")
    if overlap := [f"{count} in {name}" for name, count in counts["overlap"].items() if count]:
        context.notes.append(f"Rows were removed because they occur in an evaluation set: {', '.join(overlap)}.")
    if counts["removals"]:
        context.notes.append(describe_removals(counts["removals"]))
    return counts


def _prepare_episodes(context: Context, gym: GymEnvironment) -> dict[str, Any]:
    """Each variant of the environment is tried, so that none fails after training."""
    if context.settings.data.group_by:
        raise InputError("Demonstrations are split by episode, so `data.group_by` cannot apply. Remove it.")
    shapes = set()
    for options in [
        {},
        gym.evaluation_options,
        *(gym.evaluation_options | each.options for each in gym.shifts.values()),
    ]:
        with closing(make_environment(gym, options)) as env:
            seen, info = env.reset(seed=0)
            image_of(gym, env, seen)
            instruction_of(gym, seen, info)
            shapes.add(action_shape(env))
    if len(shapes) > 1:
        raise InputError(
            "A shift, or environment.evaluation_options, changes the actions. One policy cannot take both."
        )
    counts = prepare_episodes(context.settings.data, gym, shapes.pop(), context.inputs["ingest"].folder, context.output)
    if left_out := sum(counts["held_out_episodes"].values()):
        context.notes.append(
            f"{left_out} demonstrations are not trained on, as their seeds belong to validation or holdout."
        )
    return counts

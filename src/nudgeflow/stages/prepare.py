"""Deduplicates and splits the data, and removes from training whatever is evaluated on."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from nudgeflow.config.environment import GymEnvironment
from nudgeflow.config.pipeline import SPLITS
from nudgeflow.data.demonstrations.ingest import prepare_episodes
from nudgeflow.data.lengths import answer_lengths, mean_lengths
from nudgeflow.data.prepare import prepare
from nudgeflow.data.removals import REMOVALS, describe_dropped, describe_removals
from nudgeflow.envs.gym import action_shape, image_of, instruction_of, make_environment
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat, prompt_token_counter
from nudgeflow.pipeline.context import Context, evaluation_file
from nudgeflow.pipeline.kept_splits import KEPT_SPLITS, read_kept_splits
from nudgeflow.pipeline.store import LENGTHS
from nudgeflow.problem import Problem, read_problems
from nudgeflow.system.files import write_json

SAMPLE_ROWS = 300


def run(context: Context) -> dict[str, Any]:
    if gym := context.settings.gym:
        return _prepare_episodes(context, gym)
    count_tokens = prompt_token_counter(context.settings.model)
    kept = read_kept_splits(context.workspace)
    counts = prepare(context.settings.data, context.inputs["ingest"].folder, context.output, count_tokens, kept)
    _check_phases_have_rows(context, counts)
    write_json(context.output / LENGTHS, _lengths(context, counts))
    context.run.attach(context.output / "rejects.jsonl")
    context.run.attach(context.output / REMOVALS)
    context.notes += describe_dropped(counts["dropped"], context.settings.data)
    if kept:
        context.notes.append(f"Rows keep the splits that {KEPT_SPLITS} records. Commit it, so that clones split alike.")
    if overlap := [f"{count} in {name}" for name, count in counts["overlap"].items() if count]:
        context.notes.append(f"Rows were removed because they occur in an evaluation set: {', '.join(overlap)}.")
    if counts["removals"]:
        context.notes.append(describe_removals(counts["removals"]))
    return counts


def _check_phases_have_rows(context: Context, sizes: dict[str, Any]) -> None:
    """Now, and not after the hours of training that may come before a phase."""
    for phase in context.settings.rl.phases:
        if phase.loss.kind == "dpo" and not any(row.is_pair for row in read_problems(context.output / "train.jsonl")):
            raise InputError(
                f"Phase {phase.name!r} learns from preference pairs, and no training row has `chosen` and `rejected`. "
                "Add a dataset that has them, or remove the phase."
            )
        if phase.guidance.kind == "databc" and not sizes["sft"] and not context.settings.distil:
            raise InputError(f"Phase {phase.name!r} imitates worked solutions, and no row has one. Set data.sft.")


def _lengths(context: Context, sizes: dict[str, Any]) -> dict[str, Any]:
    """The mean tokens of each kind of set, and the length of every answer that is scored."""
    chat, benchmarks = Chat(context.settings.model), list(map(evaluation_file, sizes["benchmarks"]))

    def rows(files: list[str]) -> Iterator[Problem]:
        return (row for file in files for row in read_problems(context.output / file))

    def means(files: list[str], size: int) -> dict[str, float]:
        return mean_lengths(list(islice(rows(files), 0, None, size // SAMPLE_ROWS + 1)), chat)

    return {
        "sft": means(["sft.jsonl"], sizes["sft"]),
        "validation": means(["validation.jsonl"], sizes["validation"]),
        "benchmarks": means(benchmarks, sum(sizes["benchmarks"].values())),
        "scored_answers": sorted(answer_lengths(rows([*map(evaluation_file, SPLITS), *benchmarks]), chat).items()),
    }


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

"""Splits seeds into training, validation and holdout, and keeps the demonstrations of training seeds alone."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from nudgeflow.config.action_codec import CODEC_FILE, ActionCodec, ActionRange
from nudgeflow.config.data import DataSettings
from nudgeflow.config.environment import GymEnvironment
from nudgeflow.data.demonstrations.files import percentile_range
from nudgeflow.data.demonstrations.ingest import RANGE_FILE, faulty_episodes, read_ingested
from nudgeflow.data.identity import digest
from nudgeflow.data.ingest import json_line
from nudgeflow.data.prepare import split_of
from nudgeflow.problem import Problem
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import read_json, write_json

Shape = tuple[int | None, int]  # the number of discrete actions, or else of continuous dimensions


def prepare_episodes(
    data: DataSettings, gym: GymEnvironment, shape: Shape, ingested: Path, output: Path
) -> dict[str, Any]:
    """train.jsonl and the evaluation sets hold seeds. sft.jsonl holds the demonstrated steps."""
    (output / "benchmarks").mkdir(parents=True, exist_ok=True)
    names, held_out, taken = [data.sft] if data.sft else data.train_names, Counter[str](), list[Any]()

    def demonstrated() -> Iterator[Problem]:
        for name in names:
            for steps in _episodes(ingested, name):
                seed = steps[0]["seed"]
                # With no seed, an episode cannot be one that is evaluated on.
                if seed is not None and (split := split_of(_seed_id(seed), data)) != "train":
                    held_out[split] += 1
                    continue
                actions = [_checked(step, shape, name) for step in steps]
                taken.extend(actions)
                for at, step in enumerate(steps):
                    chunk = (actions[at : at + gym.chunk] + actions[-1:] * gym.chunk)[: gym.chunk]
                    key, columns = digest(f"{name} {step['episode']} {at}"), {"image": step["image"]}
                    aliases = [] if seed is None or at else [_seed_id(seed)]
                    yield Problem(
                        key,
                        step["instruction"],
                        "general",
                        solution=json.dumps(chunk),
                        dataset=name,
                        aliases=aliases,
                        columns=columns,
                    )

    sizes = {"sft": _write(output / "sft.jsonl", demonstrated())}
    if not taken:
        raise InputError("No demonstration is left to train on. Add more episodes.")
    write_json(output / CODEC_FILE, {"codec": _codec(gym, shape, ingested, taken).model_dump()})
    sizes["train"] = _write(output / "train.jsonl", _seeds(data, "train", gym.training_seeds, {}))
    scored = {"options": gym.evaluation_options}
    for split in ("validation", "holdout"):
        sizes[split] = _write(output / f"{split}.jsonl", _seeds(data, split, gym.evaluation_seeds, scored))
    shifts = {}
    for name, shift in gym.shifts.items():
        changed = {"options": gym.evaluation_options | shift.options, "wording": shift.instruction}
        shifts[name] = _write(
            output / f"benchmarks/{name}.jsonl", _seeds(data, "holdout", gym.evaluation_seeds, changed)
        )
    return sizes | {"benchmarks": shifts, "held_out_episodes": dict(held_out)}


def _episodes(ingested: Path, name: str) -> Iterator[list[dict[str, Any]]]:
    """Each sound episode once all its steps are read, whatever their order in the files."""
    faults, pending = faulty_episodes(read_ingested(ingested, name)), defaultdict(list)
    lengths = Counter(step["episode"] for step in read_ingested(ingested, name))
    for step in (each for each in read_ingested(ingested, name) if each["episode"] not in faults):
        pending[episode := step["episode"]].append(step)
        if len(pending[episode]) == lengths[episode]:
            yield sorted(pending.pop(episode), key=lambda each: each["step"])


def _checked(step: dict[str, Any], shape: Shape, name: str) -> Any:
    (discrete, dimensions), action = shape, step["action"]
    values = action if isinstance(action, list) else [action]
    if discrete and len(values) == 1 and values[0] in range(discrete):
        return int(values[0])
    if not discrete and len(values) == dimensions:
        return values
    wanted = f"one of 0 to {discrete - 1}" if discrete else f"{dimensions} numbers"
    raise InputError(
        f"{name}, {step['place']}: the action is {action}, but the environment takes {wanted}. Check both."
    )


def _codec(gym: GymEnvironment, shape: Shape, ingested: Path, taken: list[Any]) -> ActionCodec:
    stored = read_json(ingested / RANGE_FILE)
    actions = (
        ActionRange(**stored) if stored else ActionRange(discrete=shape[0]) if shape[0] else percentile_range(taken)
    )
    if (actions.discrete, len(actions.low)) != shape:
        raise InputError(
            f"The demonstrations have {actions.describe()}, which the environment does not take. Check both."
        )
    return ActionCodec(
        **actions.model_dump(), chunk=gym.chunk, bins=ActionCodec().bins if actions.discrete else gym.bins
    )


def _seed_id(seed: int) -> str:
    return digest(f"seed {seed}")


def _seeds(data: DataSettings, split: str, size: int, columns: dict[str, Any]) -> Iterator[Problem]:
    seeds = islice((seed for seed in count() if split_of(_seed_id(seed), data) == split), size)
    return (Problem(_seed_id(seed), f"seed {seed}", "general", columns={"seed": seed, **columns}) for seed in seeds)


def _write(path: Path, problems: Iterable[Problem]) -> int:
    with path.open("wb") as lines:
        return sum(bool(lines.write(json_line(problem.to_dict()))) for problem in problems)

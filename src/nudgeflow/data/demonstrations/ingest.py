"""Reads demonstrations once, and splits their seeds. Only those of training seeds are trained on."""

import base64
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from pathlib import Path
from typing import Any

import orjson

from nudgeflow.config.actions import CODEC_FILE, ActionCodec, ActionRange
from nudgeflow.config.data import DataSettings
from nudgeflow.config.environment import GymEnvironment
from nudgeflow.data.demonstrations.files import files_of, percentile_range, read_steps, stored_range
from nudgeflow.data.identity import digest
from nudgeflow.data.ingest import json_line
from nudgeflow.data.prepare import split_of
from nudgeflow.errors import InputError
from nudgeflow.models.frame import from_file_bytes
from nudgeflow.problem import Problem
from nudgeflow.system.files import read_json, write_json

RANGE_FILE = "actions.json"

Shape = tuple[int | None, int]  # the number of discrete actions, or else of continuous dimensions


def ingest_demonstrations(locations: Mapping[str, Path], output: Path) -> dict[str, Any]:
    files = {name: files_of(folder) for name, folder in locations.items()}
    ranges: dict[ActionRange, Path] = {}
    for file in (file for each in files.values() for file in each):
        if stored := stored_range(file):
            ranges.setdefault(stored, file)
    if len(ranges) > 1:
        (one, here), (other, there), *_ = ranges.items()
        raise InputError(
            f"{here} has {one.describe()}, but {there} has {other.describe()}. One run needs one codec: "
            "import them in one command, or with the same --codec."
        )
    write_json(output / RANGE_FILE, next((each.model_dump() for each in ranges), None))
    return {"datasets": {name: _ingest(own, locations[name], output / f"{name}.jsonl") for name, own in files.items()}}


def read_ingested(ingested: Path, name: str) -> Iterator[dict[str, Any]]:
    with (ingested / f"{name}.jsonl").open("rb") as lines:
        yield from map(orjson.loads, lines)


def faulty_episodes(steps: Iterator[dict[str, Any]]) -> dict[str, str]:
    """By episode, why it is dropped. One bad step spoils it, as a chunk of actions could span the gap."""
    faults, numbers = dict[str, str](), defaultdict(list)
    for step in steps:
        numbers[step["episode"]].append(step["step"])
        if step["fault"]:
            faults.setdefault(step["episode"], step["fault"])
    for episode in (each for each in numbers if each not in faults):
        if sorted(numbers[episode]) != list(range(first := min(numbers[episode]), first + len(numbers[episode]))):
            faults[episode] = "steps are missing or repeated"
    return faults


def _ingest(files: list[Path], folder: Path, target: Path) -> dict[str, Any]:
    with target.open("wb") as lines:
        for file in files:
            for number, step in enumerate(read_steps(file), 1):
                lines.write(json_line(_line(step, file.relative_to(folder).as_posix(), number)))
    faults = faulty_episodes(read_ingested(target.parent, target.stem))
    counts = Counter(faults.get(step["episode"]) for step in read_ingested(target.parent, target.stem))
    rows, kept = counts.total(), counts.pop(None, 0)
    return {
        "layout": "demonstrations",
        "rows": rows,
        "kept": kept,
        "dropped": dict(counts),
        "solutions": kept,
        "kinds": {},
    }


def _line(step: dict[str, Any], file: str, number: int) -> dict[str, Any]:
    line = {"place": f"{file}, row {number}", "episode": f"{file}, episode {step['episode']}", "seed": step.get("seed")}
    line |= {"step": step["step"], "instruction": step["instruction"], "action": step["action"], "fault": None}
    values = step["action"] if isinstance(step["action"], list) else [step["action"]]
    if not isinstance(step["step"], int) or step["episode"] is None or not isinstance(line["seed"], int | None):
        return line | {"fault": "episode, step or seed is no whole number", "step": 0, "seed": None}
    if not (isinstance(step["instruction"], str) and step["instruction"].strip()):
        return line | {"fault": "no instruction"}
    if not values or not all(isinstance(each, int | float) and math.isfinite(each) for each in values):
        return line | {"fault": "the action is not finite numbers", "action": None}
    try:
        height, width, _ = from_file_bytes(step["image"]).shape
    except (OSError, TypeError):
        return line | {"fault": "the image cannot be read"}
    return line | {"height": height, "width": width, "image": base64.b64encode(step["image"]).decode()}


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

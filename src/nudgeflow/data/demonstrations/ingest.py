"""Reads demonstrations once. For a dataset NAME it writes NAME.jsonl: a line for each step, with any fault."""

import base64
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson

from nudgeflow.config.action_codec import ActionRange
from nudgeflow.data.demonstrations.files import files_of, read_steps, stored_range
from nudgeflow.data.ingest import json_line
from nudgeflow.models.frame import from_file_bytes
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import write_json

RANGE_FILE = "actions.json"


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

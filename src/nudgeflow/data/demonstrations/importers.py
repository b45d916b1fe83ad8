"""Reads the episodes of Minari and LeRobot v3 datasets as our steps."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nudgeflow.errors import InputError
from nudgeflow.system.files import read_json
from nudgeflow.system.plugins import import_extra

Step = dict[str, Any]

ACTION_COLUMNS = ("action", "actions")  # LeRobot's name, and openpi's


@dataclass(frozen=True)
class Choices:
    """What a dataset may leave open."""

    image: str | None = None  # the camera
    instruction: str | None = None


def read_episodes(folders: Sequence[Path], choices: Choices) -> Iterator[Step]:
    """Episodes are numbered anew, across all the folders."""
    numbers = count()
    for folder in folders:
        for steps in _reader(folder)(folder, choices):
            number = next(numbers)
            yield from (step | {"episode": number, "step": place} for place, step in enumerate(steps))


def _reader(folder: Path) -> Any:
    if (folder / "meta/info.json").is_file():
        return _lerobot
    if (folder / "data/metadata.json").is_file():
        return _minari
    raise InputError(
        f"{folder} has neither meta/info.json (LeRobot) nor data/metadata.json (Minari). Name the dataset's own "
        "folder. Parquet in our own layout goes in with `nudgeflow data add`."
    )


def _minari(folder: Path, choices: Choices) -> Iterator[list[Step]]:
    import_extra("h5py", "minari", "Reading a Minari dataset")
    dataset = import_extra("minari", "minari", "Reading a Minari dataset").MinariDataset(folder / "data")
    described = dataset.storage.get_episode_metadata(dataset.episode_indices)
    first = int(getattr(dataset.action_space, "start", 0))
    for episode, metadata in zip(dataset.iterate_episodes(), described, strict=True):
        seen = episode.observations if isinstance(episode.observations, Mapping) else {"": episode.observations}
        cameras = [name for name, each in seen.items() if getattr(each, "ndim", 0) == 4 and each.dtype == np.uint8]
        images = seen[_camera(folder, cameras, choices)]
        texts = next((seen[key] for key in ("instruction", "mission") if key in seen), None)
        if texts is None and choices.instruction is None:
            raise InputError(f"The observations in {folder} have no instruction. Give one with --instruction.")
        seed = metadata.get("seed")
        yield [
            {"image": images[at], "action": action - first, "instruction": choices.instruction or texts[at]}  # type: ignore[index]
            | {"seed": None if seed is None else int(seed)}
            for at, action in enumerate(episode.actions)
        ]


def _lerobot(folder: Path, choices: Choices) -> Iterator[Iterator[Step]]:
    info = read_json(folder / "meta/info.json")
    if not str(info.get("codebase_version")).startswith("v3"):
        raise InputError(f"{folder} is LeRobot {info.get('codebase_version')}. Convert it to v3 with LeRobot's script.")
    cameras = [name for name, feature in info["features"].items() if feature["dtype"] in ("image", "video")]
    camera = _camera(folder, cameras, choices)
    is_video = info["features"][camera]["dtype"] == "video"
    tasks = pd.read_parquet(folder / "meta/tasks.parquet")
    texts = dict(zip(tasks["task_index"], tasks.get("task", tasks.index), strict=True))
    episodes = pd.concat(map(pd.read_parquet, sorted((folder / "meta/episodes").rglob("*.parquet"))))
    action = next((name for name in ACTION_COLUMNS if name in info["features"]), ACTION_COLUMNS[0])
    for episode, rows in _lerobot_episodes(folder, info, episodes):
        if action not in rows:
            raise InputError(f"{folder} has no column {' or '.join(ACTION_COLUMNS)}. Rename the one with the actions.")
        if is_video:
            images = _video_frames(folder, info, camera, episode, rows["timestamp"].tolist())
        else:
            images = (cell["bytes"] for cell in rows[camera])
        yield (
            {"image": image, "action": taken, "instruction": choices.instruction or texts[task]}
            for image, taken, task in zip(images, rows[action], rows["task_index"], strict=True)
        )


def _lerobot_episodes(folder: Path, info: Any, listing: pd.DataFrame) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Each episode's entry and its frames, from whichever files hold them: edits leave the listed file stale."""
    files = defaultdict(list)
    for path in sorted(folder.glob(re.sub(r"\{.*?\}", "*", info["data_path"]))):
        for number in pd.read_parquet(path, columns=["episode_index"])["episode_index"].unique():
            files[number].append(path)
    if odd := set(listing["episode_index"]).symmetric_difference(files):
        raise InputError(
            f"Episode {min(odd)} of {folder} is in only one of meta/episodes and data/. Download the whole dataset."
        )
    read = lru_cache(maxsize=1)(pd.read_parquet)
    for episode in listing.sort_values("episode_index").to_dict("records"):
        number = episode["episode_index"]
        parts = [table[table["episode_index"] == number] for table in map(read, files[number])]
        rows = pd.concat(parts).sort_values("frame_index")
        if len(rows) != episode.get("length", len(rows)) or (rows["frame_index"].diff().dropna() != 1).any():
            raise InputError(
                f"Episode {number} of {folder} has frames missing or repeated. Download the dataset again."
            )
        yield episode, rows


def _video_frames(folder: Path, info: Any, camera: str, episode: Any, times: list[float]) -> Iterator[Any]:
    """One file holds many episodes, so each frame is found by its time."""
    where = {name: episode[f"videos/{camera}/{name}"] for name in ("chunk_index", "file_index")}
    path, start = (
        _inside(folder, info["video_path"], video_key=camera, **where),
        episode[f"videos/{camera}/from_timestamp"],
    )
    tolerance = 0.5 / info["fps"]
    with closing(import_extra("av", "lerobot", "Reading LeRobot's videos").open(str(path))) as video:
        stream = video.streams.video[0]
        video.seek(int(max(start - tolerance, 0) / stream.time_base), stream=stream)
        frames = video.decode(stream)
        for time in times:
            frame = next((each for each in frames if each.time > start + time - tolerance), None)
            if frame is None or frame.time > start + time + tolerance:
                raise InputError(f"{path} has no frame at {start + time:.3f} s. Download the dataset again.")
            yield frame.to_ndarray(format="rgb24")


def _inside(folder: Path, pattern: str, **parts: Any) -> Path:
    if not (path := folder / pattern.format(**parts)).is_file():
        raise InputError(f"{path} is missing. Download the whole dataset.")
    return path


def _camera(folder: Path, cameras: list[str], choices: Choices) -> str:
    if choices.image in cameras or (choices.image is None and len(cameras) == 1):
        return choices.image or cameras[0]
    if not cameras:
        raise InputError(f"{folder} has no images, and an action policy acts on a frame. Record it with rendering.")
    raise InputError(f"{folder} has the cameras {', '.join(cameras)}. Choose one with --image.")

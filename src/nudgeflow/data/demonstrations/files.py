"""Our Parquet: a row for each step, with a lossless image. The file's metadata holds the range of its actions."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nudgeflow.config.actions import ActionRange
from nudgeflow.data.records import column_name
from nudgeflow.errors import InputError
from nudgeflow.models.frame import to_png

RANGE_KEY = b"nudgeflow.actions"
REQUIRED = ("episode", "step", "instruction", "image", "action")
BATCH_ROWS = 256


def write_demonstrations(path: Path, steps: Iterable[Mapping[str, Any]], actions: ActionRange | None = None) -> int:
    """Each step has `episode`, `step`, `instruction`, `image` and `action`, and may have `seed`. Returns their number.

    An image is an array or a file's bytes. Unless `actions` is given, continuous ones get their 1st to 99th percentile.
    """
    rows, taken = map(_stored, steps), list[Any]()
    if not (batch := list(islice(rows, BATCH_ROWS))):
        raise InputError("There is no step to write. Check the source.")
    action = pa.list_(pa.float64()) if isinstance(batch[0]["action"], list) else pa.int64()
    kinds = {"episode": pa.int64(), "seed": pa.uint64(), "step": pa.int64(), "instruction": pa.string()}
    schema = pa.schema(kinds | {"image": pa.binary(), "action": action})
    with pq.ParquetWriter(path, schema) as writer:
        while batch:
            writer.write_table(pa.Table.from_pylist(batch, schema))
            taken += [row["action"] for row in batch]
            batch = list(islice(rows, BATCH_ROWS))
        if actions or action != pa.int64():
            writer.add_key_value_metadata({RANGE_KEY: (actions or percentile_range(taken)).model_dump_json()})
    return len(taken)


def percentile_range(actions: list[list[float]]) -> ActionRange:
    low, high = np.nanpercentile(np.array(actions), [1, 99], axis=0)
    return ActionRange(low=tuple(low.tolist()), high=tuple(high.tolist()))


def files_of(folder: Path) -> list[Path]:
    if not (files := sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".parquet")):
        raise InputError(f"{folder} holds no Parquet file of demonstrations. Add some with `nudgeflow data import`.")
    return files


def stored_range(file: Path) -> ActionRange | None:
    stored = (_open(file).metadata.metadata or {}).get(RANGE_KEY)
    return ActionRange.model_validate_json(stored) if stored else None


def read_steps(file: Path) -> Iterator[dict[str, Any]]:
    opened = _open(file)
    names = {column_name(name): name for name in opened.schema_arrow.names}
    if missing := [name for name in REQUIRED if name not in names]:
        raise InputError(
            f"{file} has no column {missing[0]!r}, only {', '.join(names)}. Demonstrations need {', '.join(REQUIRED)}. "
            "For a Minari or LeRobot dataset, use `nudgeflow data import`."
        )
    wanted = {name: names[name] for name in (*REQUIRED, "seed") if name in names}
    for batch in opened.iter_batches(BATCH_ROWS, columns=list(wanted.values())):
        for row in batch.to_pylist():
            step = {name: row[column] for name, column in wanted.items()}
            # Hugging Face datasets keep an image in a struct.
            yield step | {"image": step["image"].get("bytes")} if isinstance(step["image"], dict) else step


def _open(file: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(file)
    except pa.ArrowInvalid as error:
        raise InputError(f"{file} is not a whole Parquet file ({error}). Write or copy it again.") from error


def _stored(step: Mapping[str, Any]) -> dict[str, Any]:
    image, action = step["image"], np.asarray(step["action"])
    return dict(step) | {
        "image": image if isinstance(image, bytes) else to_png(np.asarray(image)),
        "action": int(action)
        if action.ndim == 0 and action.dtype.kind in "iu"
        else action.astype(float).ravel().tolist(),
    }

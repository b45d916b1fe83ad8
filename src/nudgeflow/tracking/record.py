"""All that an MLflow run is to hold, kept on our side so that it can be sent at any time, and more than once."""

import math
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from nudgeflow.redaction import public

MAX_TEXT = 6000  # MLflow's limit for a parameter
Point = tuple[str, float, int, int]  # key, value, time, step


def now() -> int:
    return int(time.time() * 1000)


def new_token() -> str:
    return uuid.uuid4().hex


class Record(BaseModel):
    """Another thread may be sending it. So its lists only grow, its mappings are replaced, and `status` is set last."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    token: str = Field(default_factory=new_token)  # a tag to find the run by, as MLflow chooses its id
    name: str
    tags: dict[str, str]
    params: dict[str, str] = {}
    points: list[Point] = []
    datasets: list[dict[str, Any]] = []
    files: list[str] = []  # within the stage's output
    started: int = Field(default_factory=now)
    ended: int | None = None
    status: str = "RUNNING"

    def end(self, status: str) -> None:
        self.ended = now()
        self.status = status


def status_after(error: BaseException | None) -> str:
    return "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"


def as_params(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value)[:MAX_TEXT] for key, value in flatten(public(settings), ".")}


def as_points(metrics: Mapping[str, float], step: int = 0) -> list[Point]:
    return [(_safe(key), float(value), now(), step) for key, value in metrics.items()]


def as_datasets(ingested: Mapping[str, Any]) -> list[dict[str, Any]]:
    """From the result of the ingest stage, which had no details in earlier releases."""
    details = ingested.get("details", {})
    return [dataset | {"details": details.get(dataset["name"], {})} for dataset in ingested["datasets"]]


def numbers_in(result: Mapping[str, Any]) -> dict[str, float]:
    leaves = dict(flatten(result, "/"))
    for key in [key for key, value in leaves.items() if key.endswith("interval") and isinstance(value, list)]:
        leaves[f"{key}_low"], leaves[f"{key}_high"] = leaves[key]
    return {
        key: float(value) for key, value in leaves.items() if isinstance(value, int | float) and math.isfinite(value)
    }


def flatten(value: Any, separator: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from flatten(inner, separator, f"{prefix}{key}{separator}")
    else:
        yield _safe(prefix[:-1]), value


def _safe(key: str) -> str:
    """MLflow takes a key for a path, and refuses one that is not in normal form."""
    parts = re.sub(r"[^\w./ -]", "_", key.replace("@", "_at_"))[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)

"""The stage cache: one folder for each key, which appears whole or not at all."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from nudgeflow.errors import InputError
from nudgeflow.system.files import digest_file, digest_value, flush, read_json, rename_durably, write_json
from nudgeflow.system.lines import COMPRESSED
from nudgeflow.tracking.record import Record
from nudgeflow.workspace.repository import Workspace

FORMAT = 1
MANIFEST = "manifest.json"
LENGTHS = "lengths.json"  # in the output of `prepare`: the tokens of its rows


def slug(name: str) -> str:
    """A stage's name as DVC and file systems allow it."""
    return re.sub(r"[^\w-]", "-", name)


class Manifest(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """What a finished stage stores beside its files: the inputs of its key, and its result."""

    format: int = FORMAT
    stage: str
    key: str
    key_inputs: dict[str, Any] = Field(alias="ingredients")  # what the key is the hash of
    files: dict[str, str]  # the SHA-256 of each output file
    sizes: dict[str, int]
    result: dict[str, Any]
    metrics: dict[str, float]
    curve: list[tuple[int, float]] = []  # the steps and values of the metric that `Stage.curve` names
    notes: list[str]
    mlflow_run_id: str  # these three may be empty while there is an `unsent` record
    mlflow_experiment_id: str
    parent_run_id: str | None
    parent_token: str | None = None  # of the pipeline run that made it
    unsent: Record | None = None  # the run, if MLflow was away when the stage ended
    image: str | None = None  # the container image that ran it, with its digest
    seconds: float = 0.0  # of the attempt that finished it
    # The SHA-256 of each plugin's file, and of each module that one imports. The key holds their code, not their bytes.
    plugin_files: dict[str, str] = {}
    plugin_modules: dict[str, str] = {}

    def digest(self, *parts: str) -> str:
        """The hash of the named files and folders, compressed or not, or of the whole output."""
        folders = tuple(f"{part}/" for part in parts)
        named = [name for name in self.files if not parts or f"{name.removesuffix(COMPRESSED)}/".startswith(folders)]
        return digest_value({name: self.files[name] for name in named})


Finished = Mapping[str, Manifest]  # by the stage's name


@dataclass(frozen=True)
class CacheEntry:
    """The place in the cache for one key of one stage, whether or not it has been computed."""

    workspace: Workspace
    stage: str
    key: str

    @property
    def folder(self) -> Path:
        return self.workspace.state("stages") / slug(self.stage) / self.key

    @property
    def work(self) -> Path:
        """What outlives a failed attempt: checkpoints, and the record of what was logged."""
        return self.folder.with_suffix(".work")

    @property
    def output(self) -> Path:
        """Where an attempt writes what becomes `folder`."""
        return self.work / "output"

    def manifest(self) -> Manifest | None:
        """None unless the stage finished and its files are all still as it left them."""
        try:
            fields = read_json(self.folder / MANIFEST)
            if fields.get("format", FORMAT) > FORMAT:
                raise InputError(f"{self.folder} was written by a newer nudgeflow. Upgrade, or delete that folder.")
            manifest = Manifest.model_validate(fields)
            intact = all(self._is_intact(name, manifest) for name in manifest.sizes)
        except (FileNotFoundError, ValueError):
            return None
        return manifest if intact else None

    def _is_intact(self, name: str, manifest: Manifest) -> bool:
        """Only a file that was written to after the manifest is hashed again."""
        now, finished = (self.folder / name).stat(), (self.folder / MANIFEST).stat().st_mtime_ns
        if now.st_size != manifest.sizes[name]:
            return False
        return now.st_mtime_ns <= finished or digest_file(self.folder / name) == manifest.files[name]

    def begin(self) -> Path:
        """An empty folder for this attempt's output. The caller holds the key's lock until it commits."""
        for name in ("output", "scratch"):
            shutil.rmtree(self.work / name, ignore_errors=True)
            (self.work / name).mkdir(parents=True)
        return self.output

    def commit(self, output: Path, manifest: Manifest) -> None:
        write_json(output / MANIFEST, manifest.model_dump())
        shutil.rmtree(self.folder, ignore_errors=True)  # a damaged earlier output
        rename_durably(output, self.folder)
        flush(self.folder.parent.parent)  # the stage's own folder may be new too
        shutil.rmtree(self.work)


def limits_passed(workspace: Workspace, stage: str) -> Iterator[dict[str, float]]:
    """The limits that each of the stage's outputs was made under."""
    for path in sorted((workspace.state("stages") / slug(stage)).glob(f"*/{MANIFEST}")):
        with suppress(FileNotFoundError, ValueError, KeyError):
            yield read_json(path)["ingredients"]["limits"]

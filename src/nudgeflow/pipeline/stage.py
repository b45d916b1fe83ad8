"""What a stage declares. The cache, the keys and the runner know stages only through this."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from nudgeflow.config.settings import Settings
from nudgeflow.errors import FatalError
from nudgeflow.pipeline.store import Finished, Manifest, slug
from nudgeflow.system.files import digest_file, digest_value
from nudgeflow.workspace.repository import Workspace

Inputs = Mapping[str, tuple[str, ...]]
Model = tuple[str, str | None]  # a hub name or folder, and its revision

# The inputs of a key that may differ between the flow and the process that computes the stage.
LOCAL_INPUTS = ("libraries", "limits")
# A kind of stage has the module of its own name in stages/, except these.
MODULES = {"warm-start": "sft"}
UP_TO_DATE = "up-to-date"  # a file in the output of `start`, if SFT and RL have nothing new for that version
PAID_ANSWERS = "answers.jsonl"  # in the output of `distil`, a copy of its journal


def teacher_journal(workspace: Workspace, key: str) -> Path:
    """Where `distil` keeps the answers that it pays for under this key. `gc` leaves them."""
    return workspace.state("teacher") / f"{key}.jsonl"


def recipe_digest(start_key_inputs: Mapping[str, Any]) -> str:
    """Of the settings, models and plugins of SFT and RL. Not of our own code, which each upgrade changes."""
    stages = start_key_inputs["training"]
    return digest_value({name: recipe | {"code": None} for name, recipe in stages.items() if name != "feedback"})


@dataclass(frozen=True)
class KeyContext:
    """What a stage may consult for the parts of its key that the settings do not give."""

    workspace: Workspace
    settings: Settings
    finished: Finished
    key_inputs: Mapping[str, Any]  # those that are known so far


@dataclass(frozen=True)
class Stage:
    """A stage, and all that its output depends on. One with special cases overrides the three methods on state."""

    name: str
    inputs: Inputs = field(default_factory=dict)  # for each earlier stage, the files and folders read from it
    settings: Mapping[str, Any] = field(default_factory=dict)
    models: Sequence[Model] = ()
    plugins: Sequence[str] = ()
    databases: Sequence[str] = ()
    libraries: Sequence[str] = ()
    limits: Mapping[str, float] = field(default_factory=dict)  # an output that passed stricter ones is valid too
    training: Sequence["Stage"] = ()  # later stages whose settings and code count in this one's key
    curve: str = ""  # the metric whose value at each step its manifest keeps, for `dvc plots`

    links_to_runs: ClassVar[bool] = False  # if so, MLflow must have the runs of all earlier stages before it starts

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def module(self) -> str:
        return f"nudgeflow.stages.{MODULES.get(self.kind, self.kind).replace('-', '_')}"

    @property
    def slug(self) -> str:
        return slug(self.name)

    def read_state(self, context: KeyContext) -> dict[str, Any]:
        """Further inputs of its key, looked up in the workspace."""
        return {}

    def pin_state(self, context: KeyContext) -> None:
        """Before the stage is computed, record whatever `read_state` must go on finding afterwards."""

    def restore_state(self, context: KeyContext) -> None:
        """Record what `pin_state` did in another copy of the workspace. The context has that copy's key inputs."""


@dataclass(frozen=True)
class StageOutput:
    """A finished stage, as a later one reads it."""

    stage: Stage
    folder: Path
    manifest: Manifest

    @property
    def result(self) -> dict[str, Any]:
        return self.manifest.result

    def verify(self) -> None:
        """Before weights are scored or shipped. A damaged output is removed, so that the next run makes it anew."""
        if damaged := [name for name, sha in self.manifest.files.items() if digest_file(self.folder / name) != sha]:
            for name in damaged:  # so that an output which shares the file is hashed again
                (self.folder / name).touch()
            shutil.rmtree(self.folder)
            raise FatalError(f"{self.folder / damaged[0]} was damaged, and is removed. Run again to make it anew.")

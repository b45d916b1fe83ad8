"""A workspace's pipeline under one set of settings: its stages, and which of them are finished."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from nudgeflow.config.loading import parse_settings, read_params, suggest
from nudgeflow.errors import FatalError, InputError
from nudgeflow.pipeline.graph import Stage, build_graph, score_stage
from nudgeflow.pipeline.keys import Keys, champion_pin, key_of, read_pin, unpin_champion
from nudgeflow.pipeline.preflight import check_sources
from nudgeflow.pipeline.store import CacheEntry, Manifest, StageOutput
from nudgeflow.system.files import write_json
from nudgeflow.workspace.repository import Workspace


class Pipeline:
    """What the commands, the flows and the executors drive. A stage never sees it, only a `Context`."""

    def __init__(self, workspace: Workspace, params: dict[str, Any]) -> None:
        self.workspace = workspace
        self.params = params
        self.settings = parse_settings(params)
        self.stages = build_graph(self.settings)
        self.finished: dict[str, Manifest] = {}  # filled in order, as stages run or are found in the cache
        self.keys = Keys(workspace, self.settings, self.stages)

    @classmethod
    def load(cls, overrides: Iterable[str] = ()) -> "Pipeline":
        """The pipeline of the current workspace."""
        workspace = Workspace.enter()
        return cls(workspace, read_params(workspace.params, overrides))

    def stage(self, name: str) -> Stage:
        for stage in [*self.stages, score_stage(self.settings)]:
            if name in (stage.name, stage.slug):
                return stage
        raise InputError(f"There is no stage {name!r}. {suggest(name, [stage.name for stage in self.stages])}")

    def before(self, stage: Stage) -> list[Stage]:
        # For `nudgeflow compare`, score stands where export does.
        return self.stages[: self.stages.index(self.stage("export") if stage.kind == "score" else stage)]

    def folder(self, name: str) -> Path:
        return CacheEntry(self.workspace, name, self.finished[name].key).folder

    def outputs_before(self, stage: Stage) -> dict[str, StageOutput]:
        before = takewhile(lambda each: each.name != stage.name, self.stages)
        done = [each for each in before if each.name in self.finished]
        return {each.name: StageOutput(each, self.folder(each.name), self.finished[each.name]) for each in done}

    def check_sources(self) -> None:
        """Fail now, not hours into the run, on a missing model or plugin, or on settings that could not work."""
        check_sources(self.keys)

    def find(self, stage: Stage) -> Manifest | None:
        """The stage's output if it is in the cache. The stages before it must be finished."""
        if stage.kind == "evaluate" and not self.is_pinned():
            return None
        manifest = self.entry(stage, self.key_inputs(stage)).manifest()
        if manifest is None and self.keys.versions_seen(stage):  # it may have run here, as under `dvc repro`
            manifest = self.entry(stage, self.key_inputs(stage, here=True)).manifest()
        if manifest:
            self.finished[stage.name] = manifest
        return manifest

    def find_all(self) -> bool:
        """Looks the stages up in order, as far as they are cached. Returns whether all are."""
        return all(map(self.find, self.stages))

    def adopt(self, name: str, key: str) -> Manifest:
        """Take as finished an output whose key another process worked out."""
        entry = CacheEntry(self.workspace, name, key)
        if (manifest := entry.manifest()) is None:
            raise FatalError(f"The output of {name} has gone from {entry.folder}. Run again to make it anew.")
        self.finished[name] = manifest
        with suppress(InputError):  # a worker lacks the plugins of earlier stages, and has no use for the note
            self.keys.note_versions(self.stage(name), manifest.key_inputs.get("libraries", {}))
        if name == "evaluate" and not self.is_pinned():  # it may have run on another disk
            write_json(self.champion_pin(), manifest.key_inputs["standing"])
        return manifest

    def entry(self, stage: Stage, key_inputs: dict[str, Any]) -> CacheEntry:
        return CacheEntry(self.workspace, stage.name, key_of(key_inputs))

    def key_inputs(self, stage: Stage, here: bool = False) -> dict[str, Any]:
        """Everything that the stage's key hashes, where its executor runs it or else `here`, in this process."""
        return self.keys.key_inputs(stage, self.finished, here)

    def champion_pin(self) -> Path:
        evaluated = self.finished.get("evaluate")
        candidate = evaluated.key_inputs if evaluated else self.keys.declared(self.stage("evaluate"), self.finished)
        return champion_pin(self.workspace, self.settings, candidate)

    def is_pinned(self) -> bool:
        return read_pin(self.champion_pin()) is not None

    def unpin_champion(self) -> None:
        unpin_champion(self.workspace, self.settings, self.finished["evaluate"])

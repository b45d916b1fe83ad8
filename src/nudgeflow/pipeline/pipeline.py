"""A workspace's pipeline under one set of settings: its stages, and which of them are finished."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nudgeflow.config.loading import parse_settings, read_params, suggest
from nudgeflow.errors import FatalError, InputError
from nudgeflow.pipeline.graph import build_graph, score_stage
from nudgeflow.pipeline.keys import Keys, key_of
from nudgeflow.pipeline.preflight import check_sources
from nudgeflow.pipeline.sources import write_down_sources
from nudgeflow.pipeline.stage import KeyContext, Stage, StageOutput
from nudgeflow.pipeline.store import MANIFEST, CacheEntry, Manifest
from nudgeflow.tracking.record import as_datasets
from nudgeflow.workspace.datasets import provide_datasets
from nudgeflow.workspace.repository import Workspace


class Pipeline:
    """What the commands, the flows and the executors drive. A stage never sees it, only a `Context`."""

    def __init__(self, workspace: Workspace, params: dict[str, Any]) -> None:
        self.workspace = workspace
        self.finished: dict[str, Manifest] = {}  # filled in order, as stages run or are found in the cache
        self._configure(params)

    def _configure(self, params: dict[str, Any]) -> None:
        self.params = params
        self.settings = parse_settings(params)
        self.stages = build_graph(self.settings)
        self.keys = Keys(self.workspace, self.settings, self.stages)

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
        """The stages that must finish first. One that is not in the graph follows the last that it reads."""
        names = [each.name for each in self.stages]
        place = names.index(stage.name) if stage.name in names else max(map(names.index, stage.inputs)) + 1
        return self.stages[:place]

    @property
    def datasets(self) -> list[dict[str, Any]]:
        """The datasets that every run in MLflow lists as its inputs, once they are ingested."""
        return as_datasets(self.finished["ingest"].result) if "ingest" in self.finished else []

    def folder(self, name: str) -> Path:
        return CacheEntry(self.workspace, name, self.finished[name].key).folder

    def outputs_before(self, stage: Stage) -> dict[str, StageOutput]:
        done = [each for each in self.before(stage) if each.name in self.finished]
        return {each.name: StageOutput(each, self.folder(each.name), self.finished[each.name]) for each in done}

    def provide_datasets(self) -> None:
        """See that the datasets are on disk, and that the settings say how each is read."""
        provide_datasets(self.workspace, self.settings)
        if found := write_down_sources(self.workspace, self.settings):
            written = {name: source.model_dump(mode="json", exclude_defaults=True) for name, source in found.items()}
            data = self.params["data"]
            self._configure(self.params | {"data": data | {"sources": (data.get("sources") or {}) | written}})

    def check_sources(self) -> None:
        """Fail now, not hours into the run, on a missing model or plugin, or on settings that could not work."""
        check_sources(self.keys)

    def find(self, stage: Stage) -> Manifest | None:
        """The stage's output if it is in the cache. The stages before it must be finished."""
        manifest = self.entry(stage, self.key_inputs(stage)).manifest()
        if manifest is None and self.keys.versions_seen(stage):  # it may have run here, as under `dvc repro`
            manifest = self.entry(stage, self.key_inputs(stage, here=True)).manifest()
        if manifest:
            self.finished[stage.name] = manifest
        return manifest

    def newest(self, stage: Stage) -> Manifest | None:
        """The stage's latest output, whatever its key."""
        files = (self.workspace.state("stages") / stage.slug).glob(f"*/{MANIFEST}")
        newest = max(files, key=lambda path: path.stat().st_mtime, default=None)
        return CacheEntry(self.workspace, stage.name, newest.parent.name).manifest() if newest else None

    def find_all(self) -> bool:
        """Looks the stages up in order, as far as they are cached. Returns whether all are."""
        return all(map(self.find, self.stages))

    def adopt(self, name: str, key: str) -> Manifest:
        """Mark as finished an output that another process has computed."""
        entry = CacheEntry(self.workspace, name, key)
        if (manifest := entry.manifest()) is None:
            raise FatalError(f"The output of {name} has gone from {entry.folder}. Run again to make it anew.")
        stage, self.finished[name] = self.stage(name), manifest
        with suppress(InputError):  # a worker lacks the plugins of earlier stages, and does not need their versions
            self.keys.note_versions(stage, manifest.key_inputs.get("libraries", {}))
        self.restore_state(stage, manifest.key_inputs)
        return manifest

    def pin_state(self, stage: Stage) -> None:
        """Call this before working out the key of a stage that is about to be computed."""
        stage.pin_state(self.keys.context(stage, self.finished))

    def restore_state(self, stage: Stage, key_inputs: dict[str, Any]) -> None:
        """Pin here what another copy of the workspace pinned for these key inputs."""
        stage.restore_state(KeyContext(self.workspace, self.settings, self.finished, key_inputs))

    def entry(self, stage: Stage, key_inputs: dict[str, Any]) -> CacheEntry:
        return CacheEntry(self.workspace, stage.name, key_of(key_inputs))

    def key_inputs(self, stage: Stage, here: bool = False) -> dict[str, Any]:
        """Everything that the stage's key hashes, where its executor runs it or else `here`, in this process."""
        return self.keys.key_inputs(stage, self.finished, here)

"""A workspace's pipeline under one set of settings: what each stage's key is, and which are finished."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nudgeflow.config.loading import parse_settings, read_params, suggest
from nudgeflow.models.source import fingerprint
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.graph import Model, Stage, build_graph, score_stage
from nudgeflow.pipeline.kept_splits import read_kept_splits
from nudgeflow.pipeline.libraries import Versions, installed_versions
from nudgeflow.pipeline.needed_graders import needed_graders
from nudgeflow.pipeline.plugin_code import PluginCode, read_plugin
from nudgeflow.pipeline.preflight import check_settings
from nudgeflow.pipeline.store import FORMAT, Entry, Manifest, limits_passed
from nudgeflow.system.errors import FatalError, InputError
from nudgeflow.system.files import digest_value, read_json, write_json
from nudgeflow.system.redaction import public
from nudgeflow.workspace.datasets import dataset_digests
from nudgeflow.workspace.repository import Workspace

KEY_LENGTH = 24
# The ingredients that may differ between the flow and the process that computes a stage.
CIRCUMSTANCES = ("libraries", "limits")


class Pipeline:
    def __init__(self, workspace: Workspace, params: dict[str, Any]) -> None:
        self.workspace = workspace
        self.params = params
        self.settings = parse_settings(params)
        self.stages = build_graph(self.settings)
        self.finished: dict[str, Manifest] = {}  # filled in order, as stages run or are found in the cache
        self._fingerprints: dict[Model, str] = {}
        self._plugins: dict[str, PluginCode] = {}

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
        return Entry(self.workspace, name, self.finished[name].key).folder

    def check_sources(self) -> None:
        """Fail now, not hours into the run, on a missing model or plugin, or on settings that could not work."""
        check_settings(self)
        for stage in self.stages:
            self._sources(stage)

    def find(self, stage: Stage) -> Manifest | None:
        """The stage's output if it is in the cache. The stages before it must be finished."""
        if stage.kind == "evaluate" and not self.champion_pin().exists():
            return None
        manifest = self.entry(stage, self.ingredients(stage)).manifest()
        if manifest is None and self._versions_seen(stage):  # it may have run here, as under `dvc repro`
            manifest = self.entry(stage, self.ingredients(stage, here=True)).manifest()
        if manifest:
            self.finished[stage.name] = manifest
        return manifest

    def find_all(self) -> bool:
        """Looks the stages up in order, as far as they are cached. Returns whether all are."""
        return all(map(self.find, self.stages))

    def adopt(self, name: str, key: str) -> Manifest:
        """Take as finished an output whose key another process worked out."""
        entry = Entry(self.workspace, name, key)
        if (manifest := entry.manifest()) is None:
            raise FatalError(f"The output of {name} has gone from {entry.folder}. Run again to make it anew.")
        self.finished[name] = manifest
        with suppress(InputError):  # a worker lacks the plugins of earlier stages, and has no use for the note
            self._note_versions(self.stage(name), manifest.ingredients.get("libraries", {}))
        if name == "evaluate" and not (pin := self.champion_pin()).exists():  # it may have run on another disk
            write_json(pin, manifest.ingredients["standing"])
        return manifest

    def entry(self, stage: Stage, ingredients: dict[str, Any]) -> Entry:
        return Entry(self.workspace, stage.name, digest_value(ingredients)[:KEY_LENGTH])

    def ingredients(self, stage: Stage, here: bool = False) -> dict[str, Any]:
        """Everything that the stage's key hashes, where its executor runs it or else `here`, in this process."""
        ingredients = self._declared(stage)
        ingredients["libraries"] = (None if here else self._versions_seen(stage)) or self._versions(stage)
        if stage.kind == "ingest":
            ingredients["datasets"] = dataset_digests(self.workspace, self.settings)
        elif stage.kind == "validate":
            ingredients["graders"] = needed_graders(self.settings, self.kinds())
        elif stage.kind == "prepare" and (kept := read_kept_splits(self.workspace)):
            ingredients["kept_splits"] = digest_value(kept)
        elif stage.kind == "start":
            # Not the champion itself, or each promotion would call for another run. It is looked up anew only
            # when there is something new to train.
            training = [each for each in self.stages if each.kind in ("sft", "rl")]
            ingredients["training"] = {each.name: self._recipe(each) for each in training}
            ingredients["registry"] = self.workspace.registry_id()
        elif stage.kind == "evaluate":
            ingredients["standing"] = read_json(self.champion_pin())
        elif stage.kind == "register":
            ingredients["registry"] = self.workspace.registry_id()
        return self._with_limits(stage, ingredients)

    def kinds(self) -> dict[str, list[str]]:
        """Each dataset's kinds of problem, once they are ingested."""
        counts = self.finished["ingest"].result.get("counts", {}) if "ingest" in self.finished else {}
        return {name: list(count["kinds"]) for name, count in counts.items()}

    def fingerprint(self, name: str, revision: str | None) -> str:
        if (name, revision) not in self._fingerprints:
            self._fingerprints[name, revision] = fingerprint(name, revision)
        return self._fingerprints[name, revision]

    def plugin(self, import_path: str) -> PluginCode:
        if import_path not in self._plugins:
            self._plugins[import_path] = read_plugin(import_path)
        return self._plugins[import_path]

    def champion_pin(self) -> Path:
        """The file that says which champion this candidate is judged against.

        It is written when the candidate is first evaluated, and dropped only if the champion changes before the
        verdict is registered. So a candidate is judged once: neither its own promotion nor a rollback reopens it.
        """
        evaluated = self.finished.get("evaluate")
        candidate = evaluated.ingredients if evaluated else self._declared(self.stage("evaluate"))
        candidate = {part: value for part, value in candidate.items() if part not in CIRCUMSTANCES}
        trial = [candidate | {"standing": None}, self.workspace.registry_id()]
        trial += [self.stage(name).settings for name in ("gate", "register")]
        return self.workspace.state("pins") / f"{digest_value(trial)[:KEY_LENGTH]}.json"

    def unpin_champion(self) -> None:
        """Have the evaluated candidate judged anew, unless a run beside this one has seen to that already."""
        pin = self.champion_pin()
        with self.workspace.lock("pins"), suppress(FileNotFoundError):
            if read_json(pin) == self.finished["evaluate"].ingredients["standing"]:
                pin.unlink()

    def _declared(self, stage: Stage) -> dict[str, Any]:
        inputs = {name: self.finished[name].digest(*parts) for name, parts in stage.inputs.items()}
        return {"format": FORMAT, "inputs": inputs, **self._recipe(stage)}

    def _recipe(self, stage: Stage) -> dict[str, Any]:
        """What the stage depends on, apart from earlier stages."""
        return {
            "settings": public(stage.settings),
            "code": code_digest(stage.module),
            **self._sources(stage),
        }

    def _sources(self, stage: Stage) -> dict[str, Any]:
        return {
            "models": [self.fingerprint(*model) for model in stage.models],
            "plugins": {path: self.plugin(path).digest for path in stage.plugins},
        }

    def _with_limits(self, stage: Stage, ingredients: dict[str, Any]) -> dict[str, Any]:
        """The stage's limits, or stricter ones under which it has finished: raising a limit repeats nothing."""
        own = ingredients | {"limits": dict(stage.limits)}
        if not stage.limits or self.entry(stage, own).manifest():
            return own
        for limits in limits_passed(self.workspace, stage.name):
            stricter = limits.keys() == stage.limits.keys() and all(limits[n] <= stage.limits[n] for n in limits)
            if stricter and self.entry(stage, own | {"limits": limits}).manifest():
                return own | {"limits": limits}
        return own

    def _versions(self, stage: Stage) -> Versions:
        versions = installed_versions(stage.libraries)
        for path in stage.plugins:
            versions |= self.plugin(path).libraries
        return versions

    def _versions_seen(self, stage: Stage) -> Versions | None:
        """The flow cannot look into an image or a worker, so it goes by what the stage last found there."""
        if self.settings.executor.kind == "process" or not (path := self._versions_file(stage)).exists():
            return None
        return dict(read_json(path))

    def _note_versions(self, stage: Stage, versions: Versions) -> None:
        if self.settings.executor.kind != "process" and self._versions_seen(stage) != versions:
            write_json(self._versions_file(stage), versions)

    def _versions_file(self, stage: Stage) -> Path:
        image = self.settings.executor.resources(stage.name).image
        plugins = [[code.own, code.unpackaged] for code in map(self.plugin, stage.plugins)]  # containers mount these
        asked = [stage.name, image, sorted(set(stage.libraries)), plugins]
        return self.workspace.state("libraries") / f"{digest_value(asked)[:KEY_LENGTH]}.json"

"""A workspace's pipeline under one set of settings: what each stage's key is, and which are finished."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nudgeflow.config.loading import parse_settings, read_params, suggest
from nudgeflow.datasets import dataset_digests
from nudgeflow.errors import FatalError, InputError
from nudgeflow.files import digest_file, digest_value, read_json, write_json
from nudgeflow.models.source import fingerprint
from nudgeflow.plugins import plugin_file
from nudgeflow.redaction import public
from nudgeflow.stages.code import code_digest
from nudgeflow.stages.graph import Model, Stage, build_graph, score_stage
from nudgeflow.stages.store import FORMAT, Entry, Manifest
from nudgeflow.workspace import Workspace

KEY_LENGTH = 24


class Pipeline:
    def __init__(self, workspace: Workspace, params: dict[str, Any]) -> None:
        self.workspace = workspace
        self.params = params
        self.settings = parse_settings(params)
        self.stages = build_graph(self.settings)
        self.finished: dict[str, Manifest] = {}  # filled in order, as stages run or are found in the cache
        self._fingerprints: dict[Model, str] = {}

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
        """Fail now, not hours into the run, on a model or plugin that cannot be found."""
        for stage in self.stages:
            self._sources(stage)

    def find(self, stage: Stage) -> Manifest | None:
        """The stage's output if it is in the cache. The stages before it must be finished."""
        if stage.kind == "evaluate" and not self.champion_pin().exists():
            return None
        manifest = self.entry(stage, self.ingredients(stage)).manifest()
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
        if name == "evaluate" and not (pin := self.champion_pin()).exists():  # it may have run on another disk
            write_json(pin, manifest.ingredients["standing"])
        return manifest

    def entry(self, stage: Stage, ingredients: dict[str, Any]) -> Entry:
        return Entry(self.workspace, stage.name, digest_value(ingredients)[:KEY_LENGTH])

    def ingredients(self, stage: Stage) -> dict[str, Any]:
        """Everything that the stage's key hashes."""
        ingredients = self._declared(stage)
        if stage.kind == "ingest":
            ingredients["datasets"] = dataset_digests(self.workspace, self.settings)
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
        return ingredients

    def champion_pin(self) -> Path:
        """The file that says which champion this candidate is judged against.

        It is written when the candidate is first evaluated, and dropped only if the champion changes before the
        verdict is registered. So a candidate is judged once: neither its own promotion nor a rollback reopens it.
        """
        evaluated = self.finished.get("evaluate")
        candidate = evaluated.ingredients if evaluated else self._declared(self.stage("evaluate"))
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
        for model in set(stage.models) - set(self._fingerprints):
            self._fingerprints[model] = fingerprint(*model)
        return {
            "models": [self._fingerprints[model] for model in stage.models],
            "plugins": {path: digest_file(plugin_file(path)) for path in stage.plugins},
        }

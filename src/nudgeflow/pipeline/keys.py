"""A stage's key: the hash of all that the stage declares it reads, as that is now."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from nudgeflow.config.settings import Settings
from nudgeflow.models.source import fingerprint
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.graph import Model, Stage, section
from nudgeflow.pipeline.kept_splits import read_kept_splits
from nudgeflow.pipeline.libraries import Versions, installed_versions
from nudgeflow.pipeline.needed_graders import ingested_kinds, needed_graders
from nudgeflow.pipeline.plugin_code import PluginCode, read_plugin
from nudgeflow.pipeline.store import FORMAT, CacheEntry, Manifest, limits_passed
from nudgeflow.rewards.databases import digest_databases
from nudgeflow.system.files import digest_value, read_json, write_json
from nudgeflow.system.redaction import public, without_passwords
from nudgeflow.workspace.datasets import dataset_digests
from nudgeflow.workspace.repository import Workspace

KEY_LENGTH = 24
# The ingredients that may differ between the flow and the process that computes a stage.
CIRCUMSTANCES = ("libraries", "limits")

Finished = Mapping[str, Manifest]


def key_of(ingredients: Any) -> str:
    return digest_value(ingredients)[:KEY_LENGTH]


class Keys:
    """Gathers the ingredients of each stage's key. It reads each model and plugin only once."""

    def __init__(self, workspace: Workspace, settings: Settings, stages: Sequence[Stage]) -> None:
        self.workspace, self.settings, self.stages = workspace, settings, stages
        self._fingerprints: dict[Model, str] = {}
        self._plugins: dict[str, PluginCode] = {}
        self._digest_databases = cache(digest_databases)

    def ingredients(self, stage: Stage, finished: Finished, here: bool) -> dict[str, Any]:
        ingredients = self.declared(stage, finished)
        ingredients["libraries"] = (None if here else self.versions_seen(stage)) or self._versions(stage)
        if "datasets" in stage.state:
            ingredients["datasets"] = dataset_digests(self.workspace, self.settings)
        if "graders" in stage.state:
            ingredients["graders"] = needed_graders(self.settings, ingested_kinds(finished))
        if "kept_splits" in stage.state and (kept := read_kept_splits(self.workspace)):
            ingredients["kept_splits"] = digest_value(kept)
        if "training" in stage.state:
            training = [each for each in self.stages if each.kind in ("sft", "warm-start", "rl")]
            ingredients["training"] = {each.name: self._recipe(each) for each in training}
        if "registry" in stage.state:
            ingredients["registry"] = self.workspace.registry_id()
        if "standing" in stage.state:
            ingredients["standing"] = read_pin(champion_pin(self.workspace, self.settings, ingredients))
        return self._with_limits(stage, ingredients)

    def declared(self, stage: Stage, finished: Finished) -> dict[str, Any]:
        """The ingredients that every stage has, and that are the same wherever it runs."""
        inputs = {name: finished[name].digest(*parts) for name, parts in stage.inputs.items()}
        return {"format": FORMAT, "inputs": inputs, **self._recipe(stage)}

    def fingerprint(self, name: str, revision: str | None) -> str:
        if (name, revision) not in self._fingerprints:
            self._fingerprints[name, revision] = fingerprint(name, revision)
        return self._fingerprints[name, revision]

    def plugin(self, import_path: str) -> PluginCode:
        if import_path not in self._plugins:
            self._plugins[import_path] = read_plugin(import_path)
        return self._plugins[import_path]

    def versions_seen(self, stage: Stage) -> Versions | None:
        """The flow cannot look into an image or a worker, so it goes by what the stage last found there."""
        if self.settings.executor.kind == "process" or not (path := self._versions_file(stage)).exists():
            return None
        return dict(read_json(path))

    def note_versions(self, stage: Stage, versions: Versions) -> None:
        if self.settings.executor.kind != "process" and self.versions_seen(stage) != versions:
            write_json(self._versions_file(stage), versions)

    def _recipe(self, stage: Stage) -> dict[str, Any]:
        """What the stage depends on, apart from earlier stages."""
        return {
            "settings": (shown := public(stage.settings)),
            # Manifests are no place for what looks like a secret, but an edit to it in a prompt must count.
            **({"masked": digest_value(real)} if (real := without_passwords(stage.settings)) != shown else {}),
            "code": code_digest(stage.module),
            "models": [self.fingerprint(*model) for model in stage.models],
            "plugins": {path: self.plugin(path).digest for path in stage.plugins},
            **({"databases": list(map(self._digest_databases, stage.databases))} if stage.databases else {}),
        }

    def _with_limits(self, stage: Stage, ingredients: dict[str, Any]) -> dict[str, Any]:
        """The stage's limits, or stricter ones under which it has finished: raising a limit repeats nothing."""
        own = dict(stage.limits)
        for limits in [own, *limits_passed(self.workspace, stage.name)] if own else []:
            serves = limits.keys() == own.keys() and all(limits[name] <= own[name] for name in own)
            if serves and CacheEntry(self.workspace, stage.name, key_of(ingredients | {"limits": limits})).manifest():
                return ingredients | {"limits": limits}
        return ingredients | {"limits": own}

    def _versions(self, stage: Stage) -> Versions:
        versions = installed_versions(stage.libraries)
        for path in stage.plugins:
            versions |= self.plugin(path).libraries
        return versions

    def _versions_file(self, stage: Stage) -> Path:
        image = self.settings.executor.resources(stage.name).image
        plugins = [[code.own, code.unpackaged] for code in map(self.plugin, stage.plugins)]  # containers mount these
        asked = [stage.name, image, sorted(set(stage.libraries)), plugins]
        return self.workspace.state("libraries") / f"{key_of(asked)}.json"


def champion_pin(workspace: Workspace, settings: Settings, candidate: Mapping[str, Any]) -> Path:
    """The file that says which champion a candidate, given as the ingredients of `evaluate`, is judged against.

    It is written when the candidate is first evaluated, and dropped if the registry changes before the
    verdict is registered, or if that champion is rolled back. So its own promotion does not reopen the verdict.
    """
    candidate = {part: value for part, value in candidate.items() if part not in CIRCUMSTANCES}
    trial = [
        candidate | {"standing": None},
        workspace.registry_id(),
        section(settings, "gate"),
        section(settings, "tracking"),
    ]
    return workspace.state("pins") / f"{key_of(trial)}.json"


def unpin_champion(workspace: Workspace, settings: Settings, evaluated: Manifest) -> None:
    """Have the evaluated candidate judged anew, unless a run beside this one has seen to that already."""
    pin = champion_pin(workspace, settings, evaluated.ingredients)
    with workspace.lock("pins"):
        if read_pin(pin) == evaluated.ingredients["standing"]:
            pin.unlink()


def read_pin(pin: Path) -> dict[str, Any] | None:
    """None also for one that a crash has left empty."""
    with suppress(FileNotFoundError, ValueError):
        return standing if isinstance(standing := read_json(pin), dict) and "champion" in standing else None
    return None

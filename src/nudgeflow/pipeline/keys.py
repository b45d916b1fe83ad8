"""A stage's key: the hash of everything that the stage declares it reads, in its present state."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from nudgeflow.config.settings import Settings
from nudgeflow.models.source import fingerprint
from nudgeflow.pipeline.code import PluginCode, Versions, code_digest, installed_versions, read_plugin
from nudgeflow.pipeline.stage import KeyContext, Model, Stage
from nudgeflow.pipeline.store import FORMAT, CacheEntry, Finished, limits_passed
from nudgeflow.redaction import public, without_passwords
from nudgeflow.rewards.sql_grader import digest_databases
from nudgeflow.system.files import digest_value, read_json, write_json
from nudgeflow.workspace.repository import Workspace

KEY_LENGTH = 24


def key_of(key_inputs: Any) -> str:
    return digest_value(key_inputs)[:KEY_LENGTH]


class Keys:
    """Gathers the inputs of each stage's key. It reads each model and plugin only once."""

    def __init__(self, workspace: Workspace, settings: Settings, stages: Sequence[Stage]) -> None:
        self.workspace, self.settings, self.stages = workspace, settings, stages
        self._fingerprints: dict[Model, str] = {}
        self._plugins: dict[str, PluginCode] = {}
        self._digest_databases = cache(digest_databases)

    def key_inputs(self, stage: Stage, finished: Finished, here: bool) -> dict[str, Any]:
        context = self.context(stage, finished)
        libraries = (None if here else self.versions_seen(stage)) or self._versions(stage)
        return self._with_limits(stage, {**context.key_inputs, "libraries": libraries, **stage.read_state(context)})

    def context(self, stage: Stage, finished: Finished) -> KeyContext:
        """Holds the inputs that the stage's fields declare, which are the same wherever it runs."""
        inputs = {name: finished[name].digest(*parts) for name, parts in stage.inputs.items()}
        declared = {"format": FORMAT, "inputs": inputs, **self._recipe(stage)}
        if stage.training:
            declared["training"] = {each.name: self._recipe(each) for each in stage.training}
        return KeyContext(self.workspace, self.settings, finished, declared)

    def fingerprint(self, name: str, revision: str | None) -> str:
        if (name, revision) not in self._fingerprints:
            self._fingerprints[name, revision] = fingerprint(name, revision)
        return self._fingerprints[name, revision]

    def plugin(self, import_path: str) -> PluginCode:
        if import_path not in self._plugins:
            self._plugins[import_path] = read_plugin(import_path)
        return self._plugins[import_path]

    def versions_seen(self, stage: Stage) -> Versions | None:
        """The library versions that the stage last found in its container or worker, which the flow cannot inspect."""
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
            # Text that looks like a secret stays out of the manifest, but editing it must still change the key.
            **({"masked": digest_value(real)} if (real := without_passwords(stage.settings)) != shown else {}),
            "code": code_digest(stage.module),
            "models": [self.fingerprint(*model) for model in stage.models],
            "plugins": {path: self.plugin(path).digest for path in stage.plugins},
            **({"databases": list(map(self._digest_databases, stage.databases))} if stage.databases else {}),
        }

    def _with_limits(self, stage: Stage, key_inputs: dict[str, Any]) -> dict[str, Any]:
        """Adds the stage's limits, or stricter ones that it has already passed, so raising a limit reruns nothing."""
        own = dict(stage.limits)
        for limits in [own, *limits_passed(self.workspace, stage.name)] if own else []:
            serves = limits.keys() == own.keys() and all(limits[name] <= own[name] for name in own)
            if serves and CacheEntry(self.workspace, stage.name, key_of(key_inputs | {"limits": limits})).manifest():
                return key_inputs | {"limits": limits}
        return key_inputs | {"limits": own}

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

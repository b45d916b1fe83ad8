"""Pins the champion that a candidate is judged against.

The key of `evaluate` reads the pin, not the registry, so a candidate's own promotion does not reopen its verdict.
The pin is removed if the registry changes before the verdict is registered, or if that champion is rolled back.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nudgeflow.config.settings import Settings
from nudgeflow.pipeline.stage import LOCAL_INPUTS
from nudgeflow.system.files import digest_value, read_json, write_json
from nudgeflow.workspace.repository import Workspace

if TYPE_CHECKING:
    from nudgeflow.tracking.registry import Registry

REGISTRY_STATE = "standing"  # its name in manifests, exam.json and gate.json
NAME_LENGTH = 24


class ChampionPin:
    """A file with the registry's state as it was when the candidate was first evaluated."""

    def __init__(self, workspace: Workspace, settings: Settings, candidate: Mapping[str, Any]) -> None:
        """`candidate` is the key inputs of `evaluate`."""
        self._workspace, self._settings, self._candidate = workspace, settings, candidate
        shared = {part: value for part, value in candidate.items() if part not in LOCAL_INPUTS}
        sections = [settings.model_dump(mode="json", include={name}) for name in ("gate", "tracking")]
        name = digest_value([shared | {REGISTRY_STATE: None}, workspace.registry_id(), *sections])
        self.path = workspace.state("pins") / f"{name[:NAME_LENGTH]}.json"

    def read(self) -> dict[str, Any] | None:
        """None if there is no pin, or a crash has left it empty."""
        with suppress(FileNotFoundError, ValueError):
            state = read_json(self.path)
            if isinstance(state, dict) and "champion" in state:
                return state
        return None

    def create(self) -> None:
        """Pin the registry as it is now, unless there is a pin already."""
        from nudgeflow.tracking.registry import Registry
        from nudgeflow.tracking.registry_state import read_registry_state

        registry = Registry(self._workspace, self._settings.tracking.model_name)
        with registry.lock():
            if self.read() is None:
                write_json(self.path, self._recover(registry) or read_registry_state(registry))

    def restore(self) -> None:
        """Pin what the candidate was judged against on another disk, unless there is a pin already."""
        if self.read() is None:
            write_json(self.path, self._candidate[REGISTRY_STATE])

    def remove(self) -> None:
        """Have the candidate judged again, unless a concurrent run has already replaced the pin."""
        with self._workspace.lock("pins"):
            if self.read() == self._candidate[REGISTRY_STATE]:
                self.path.unlink()

    def _recover(self, registry: "Registry") -> dict[str, Any] | None:
        """What a damaged pin held, if its candidate is registered. Judging it again would make a second version."""
        from nudgeflow.tracking.registry import LINEAGE

        for version in reversed(registry.versions()) if self.path.exists() else ():
            if version.facts.get("pin") == self.path.name:
                stages = registry.read(version.run_id, LINEAGE)["stages"]
                gate = next(each for each in stages if each["name"] == "gate")
                return registry.read(gate["mlflow_run_id"], "gate.json")[REGISTRY_STATE]
        return None

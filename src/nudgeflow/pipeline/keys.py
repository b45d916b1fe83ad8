"""A stage's key: the hash of all that the stage declares it reads, as that is now.

Which system prompt that was cannot be told from today's data, so the ids are copied once from the stored splits
into a file of the workspace, which git can carry to its clones.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from nudgeflow.config.rewards import entries_of
from nudgeflow.config.settings import Settings
from nudgeflow.data.identity import KeptSplits, bare_id
from nudgeflow.errors import InputError
from nudgeflow.models.source import fingerprint
from nudgeflow.pipeline.code import PluginCode, Versions, code_digest, installed_versions, read_plugin
from nudgeflow.pipeline.graph import Model, Stage, section
from nudgeflow.pipeline.store import FORMAT, MANIFEST, CacheEntry, Manifest, limits_passed
from nudgeflow.problem import read_problems
from nudgeflow.redaction import public, without_passwords
from nudgeflow.rewards.base import usual_grader
from nudgeflow.rewards.sql_grader import digest_databases
from nudgeflow.system.files import digest_value, read_json, write_json, write_text
from nudgeflow.workspace.datasets import dataset_digests
from nudgeflow.workspace.repository import Workspace

KEPT_SPLITS = "kept-splits.json"
ID = re.compile(r"[0-9a-f]{16}")

KEY_LENGTH = 24
# The inputs that may differ between the flow and the process that computes a stage.
CIRCUMSTANCES = ("libraries", "limits")

Finished = Mapping[str, Manifest]


def kept_splits_files(workspace: Workspace) -> list[Path]:
    """The file, written first if it is due. Most workspaces need none."""
    path, searched = workspace.root / KEPT_SPLITS, workspace.state() / "no-kept-splits"
    if not path.exists() and not searched.exists() and (outputs := _split_by_whole_prompt(workspace)):
        if kept := _stored_ids(outputs):
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(ids)}" for key, ids in sorted(kept.items()))
            write_text(path, f"{{\n{lines}\n}}\n")
        else:
            searched.touch()
    return [path] if path.exists() else []


def read_kept_splits(workspace: Workspace) -> KeptSplits:
    for path in kept_splits_files(workspace):
        with suppress(ValueError, TypeError, AttributeError):
            kept: KeptSplits = read_json(path)
            if all(ids and all(map(ID.fullmatch, ids)) for ids in kept.values()):
                return kept
        raise InputError(f"{path} is damaged. Restore it from git, or delete it to have it written again.")
    return {}


def _split_by_whole_prompt(workspace: Workspace) -> list[Path]:
    """Those outputs of the prepare stage, the newest first. Later ones all have a removals.json."""
    manifests = workspace.state("stages").glob(f"prepare/*/{MANIFEST}")
    old = [path for path in manifests if not path.with_name("removals.json").exists()]
    return [path.parent for path in sorted(old, key=lambda path: (path.stat().st_mtime_ns, path), reverse=True)]


def _stored_ids(outputs: list[Path]) -> dict[str, list[str]]:
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for path in _stored_files(outputs):
        for problem in read_problems(path):
            found[bare_id(problem)][problem.id] = None
    return {bare: list(ids) for bare, ids in found.items() if list(ids) != [bare]}


def _stored_files(outputs: list[Path]) -> Iterator[Path]:
    """A separate SFT dataset was trained on but never split, so it must not decide where a row goes."""
    for splits in (("holdout", "validation", "train"), ("sft",)):
        yield from filter(Path.exists, (output / f"{split}.jsonl" for output in outputs for split in splits))


def ingested_kinds(finished: Mapping[str, Manifest]) -> dict[str, list[str]]:
    """Each dataset's kinds of problem, once they are ingested. `general:json` is one whose golds call for `json`."""
    counts = finished["ingest"].result.get("counts", {}) if "ingest" in finished else {}
    return {name: count.get("tasks") or list(count["kinds"]) for name, count in counts.items()}


def needed_graders(settings: Settings, kinds: Mapping[str, Iterable[str]]) -> list[str]:
    """`kinds` has each dataset's kinds of problem. Refuses a grader that is missing, or could grade none of them."""
    if settings.gym:
        return []
    # A user's environment may give the rewards itself.
    may_reward = bool(
        settings.environment and (settings.environment.plugins or getattr(settings.environment, "url", None))
    )
    data, needed, scored_by = settings.data, set(), set()
    uses = [("evaluation", settings.evaluation_rewards, name) for name in (*data.train_names, *data.benchmarks)]
    if any(not phase.learns_from_pairs for phase in settings.rl.phases):
        uses += [("rewards", settings.rewards, name) for name in data.train_names]
    for block, rewards, dataset in uses:
        tasks = [task.partition(":")[::2] for task in kinds.get(dataset, ())]
        chosen = {entry.grader for entry in entries_of(rewards.graders.get(dataset, []))}
        for name, fitting in (("math", {"math", "general"}), ("code", {"code"})):
            if name in chosen and tasks and fitting.isdisjoint(kind for kind, _ in tasks):
                key = "evaluation" if block == "evaluation" and dataset in settings.evaluation.graders else "rewards"
                raise InputError(
                    f"{key}.graders.{dataset} is {name}, but that dataset has no {name} problem, so nothing could be "
                    "graded. Remove the entry, or name a grader of your own."
                )
        graders = chosen or {usual_grader(rewards, *task) for task in tasks}
        if "reward-model" in graders and rewards.reward_model is None and not may_reward:
            raise InputError(
                f"The dataset {dataset!r} holds dialogue, which is graded by a reward model or by a chat model. Set "
                f"rewards.reward_model.name or rewards.rubric, or name another grader in rewards.graders.{dataset}."
            )
        needed |= graders
        scored_by |= graders if block == "evaluation" else set()
    all_known = all(kinds.get(dataset) for _, _, dataset in uses)
    if settings.evaluation.reward_model and all_known and "reward-model" not in scored_by:
        raise InputError(
            "evaluation.reward_model would score nothing, as no dataset is graded by a reward model. "
            "Set evaluation.graders.DATASET to reward-model, or remove it."
        )
    return sorted(needed)


def check_sandbox(settings: Settings, graders: Iterable[str]) -> None:
    if "code" in graders:
        from nudgeflow.rewards.sandbox import Sandbox

        Sandbox(settings.rewards)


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
        key_inputs = self.declared(stage, finished)
        key_inputs["libraries"] = (None if here else self.versions_seen(stage)) or self._versions(stage)
        if "datasets" in stage.state:
            key_inputs["datasets"] = dataset_digests(self.workspace, self.settings)
        if "graders" in stage.state:
            key_inputs["graders"] = needed_graders(self.settings, ingested_kinds(finished))
        if "kept_splits" in stage.state and (kept := read_kept_splits(self.workspace)):
            key_inputs["kept_splits"] = digest_value(kept)
        if "training" in stage.state:
            training = [each for each in self.stages if each.kind in ("sft", "warm-start", "rl")]
            key_inputs["training"] = {each.name: self._recipe(each) for each in training}
        if "registry" in stage.state:
            key_inputs["registry"] = self.workspace.registry_id()
        if "standing" in stage.state:
            key_inputs["standing"] = read_pin(champion_pin(self.workspace, self.settings, key_inputs))
        return self._with_limits(stage, key_inputs)

    def declared(self, stage: Stage, finished: Finished) -> dict[str, Any]:
        """The inputs that every stage has, and that are the same wherever it runs."""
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

    def _with_limits(self, stage: Stage, key_inputs: dict[str, Any]) -> dict[str, Any]:
        """The stage's limits, or stricter ones under which it has finished: raising a limit repeats nothing."""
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


def champion_pin(workspace: Workspace, settings: Settings, candidate: Mapping[str, Any]) -> Path:
    """The file that says which champion a candidate, given as the inputs of `evaluate`, is judged against.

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
    pin = champion_pin(workspace, settings, evaluated.key_inputs)
    with workspace.lock("pins"):
        if read_pin(pin) == evaluated.key_inputs["standing"]:
            pin.unlink()


def read_pin(pin: Path) -> dict[str, Any] | None:
    """None also for one that a crash has left empty."""
    with suppress(FileNotFoundError, ValueError):
        return (
            registry_state
            if isinstance(registry_state := read_json(pin), dict) and "champion" in registry_state
            else None
        )
    return None

"""The models that stages and commands score: the base, the trained ones, and those that a user names."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

from nudgeflow.config.actions import CODEC_FILE
from nudgeflow.config.forms import Form
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import IMPORTED_ROOM, TASK_FILE, TaskRecord
from nudgeflow.errors import InputError
from nudgeflow.evaluation.evaluator import Evaluator, SavedModel, open_evaluator
from nudgeflow.models.loading import as_action_policy, stored_codec, task_model
from nudgeflow.models.source import BUILTIN, fingerprint, model_file
from nudgeflow.pipeline.code import MASKING, MODELLING, code_digest
from nudgeflow.pipeline.context import Context
from nudgeflow.sampling import offline
from nudgeflow.system.files import digest_value, read_json
from nudgeflow.tracking.registry import ALIAS, Registry

VERSION = re.compile(rf"(?P<bare>\d+|{ALIAS})|(?:models:/(?P<uri>[^/@]+)[/@]|(?P<name>[^/@]+)@)(?P<reference>[\w-]+)")


def trained_models(context: Context) -> list[SavedModel]:
    """The models of SFT, the RL phases and feedback among the stage's inputs, in the order that they were trained."""
    return [
        SavedModel(name, context.inputs[name].manifest.digest("model"), partial(folder.joinpath, "model"))
        for name in context.stage.inputs
        if name.partition(":")[0] in ("sft", "rl", "feedback") and (folder := context.trained(name))
    ]


@contextmanager
def stage_evaluator(context: Context, form: Form | None) -> Iterator[Evaluator]:
    """Answers are cached in the workspace, so `evaluate` reuses those of `export` and of earlier runs."""
    settings, read, libraries = context.settings, context.key_inputs["settings"], context.key_inputs["libraries"]
    identity = [
        read["model"],
        read["compute"],
        context.key_inputs.get("masked"),
        code_digest(offline.__name__),
        *map(libraries.get, (*MODELLING, *MASKING, "vllm")),
    ]
    base, store = task_model(settings, context.prepared), context.workspace.state("answers")
    options = {"progress": context.progress.update, "store": store, "identity": identity, "form": form}
    with open_evaluator(settings, base, context.evaluation_reward_model, **options) as evaluator:
        yield evaluator


def as_place(name: str) -> str:
    """A folder's absolute path, since commands work in the workspace's root. Any other name stays."""
    return str(Path(name).resolve()) if Path(name).is_dir() and name != "base" and not VERSION.fullmatch(name) else name


def model_settings(name: str, base: ModelSettings) -> ModelSettings:
    """For a folder or a hub `NAME[@REVISION]`. It gets the task's prompt, unless nudgeflow exported it with one."""
    place, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    if name == "base" or (not revision and Path(place).resolve() == Path(base.name).resolve()):
        return base
    fingerprint(place, revision or None)  # raises if there is no such model
    own = ModelSettings(name=place, revision=revision or None, trust_remote_code=base.trust_remote_code)
    if codec := stored_codec(own):
        return as_action_policy(own, codec)
    if _was_exported(own):
        return own
    return own.model_copy(update={"prompt_template": base.prompt_template, "system_prompt": base.system_prompt})


def named_model(name: str, base: ModelSettings, registry: Registry, downloads: ExitStack) -> SavedModel:
    if version := VERSION.fullmatch(name):
        owner = version["uri"] or version["name"]
        registry = Registry(registry.workspace, owner) if owner else registry
        found = registry.own_version(version["bare"] or version["reference"])
        download = cache(lambda: downloads.enter_context(registry.weights(found.number)))
        return SavedModel(name, found.facts["model_digest"], download, exported=True)
    model = model_settings(name, base)
    digest = digest_value([fingerprint(model.name, model.revision), model.model_dump(mode="json")])
    if model == base:
        return SavedModel(name, digest, lambda: None)
    if (_was_exported(model) or Path(model.name, CODEC_FILE).is_file()) and Path(model.name, "config.json").is_file():
        return SavedModel(name, digest, lambda: Path(model.name), exported=True)
    return SavedModel(name, digest, lambda: None, source=model)


def imported_task(model: ModelSettings, settings: Settings) -> TaskRecord:
    """The record that the model came with. Otherwise the workspace's, with room for answers of unknown length."""
    stored = None if model.name in BUILTIN else model_file(model.name, model.revision, TASK_FILE)
    if stored and (task := TaskRecord.read(stored.parent)):
        return task
    config = None if model.name in BUILTIN else model_file(model.name, model.revision, "tokenizer_config.json")
    template = model.prompt_template or (read_json(config).get("prompt_template") if config else None)
    room = max(settings.evaluation.max_new_tokens, IMPORTED_ROOM)
    own = {"prompt_template": template, "max_new_tokens": room, "imported": True, "abstain_below": None}
    return TaskRecord.of(settings).model_copy(update=own)


def refuse_version(name: str) -> None:
    if VERSION.fullmatch(name):
        raise InputError(f"{name} names a registered version. Give a folder, as ./{name} if it is one, or a hub name.")


def _was_exported(model: ModelSettings) -> bool:
    config = model_file(model.name, model.revision, "tokenizer_config.json")
    return config is not None and "chat_control_tokens" in read_json(config)

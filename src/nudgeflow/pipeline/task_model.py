"""The base model as a run trains it. An action policy also has the codec that `prepare` worked out."""

from pathlib import Path

from nudgeflow.config.action_codec import CODEC_FILE, ActionCodec
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.models.loading import as_action_policy
from nudgeflow.system.files import read_json


def task_model(settings: Settings, prepared: Path) -> ModelSettings:
    if not settings.gym:
        return settings.model
    return as_action_policy(settings.model, ActionCodec(**read_json(prepared / CODEC_FILE)["codec"]))

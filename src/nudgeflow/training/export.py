"""Writes plain Hugging Face folders."""

import hashlib
import shutil
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import GenerationConfig

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import load_model, model_at
from nudgeflow.models.source import ADAPTER_FOLDER


def save_model(model: Any, weights: dict[str, Tensor], chat: Chat, folder: Path) -> None:
    """With the template and stop ids of training, and none of the base model's sampling defaults."""
    for tied, source in model.all_tied_weights_keys.items():
        if source in weights:
            weights.pop(tied, None)
    padding = chat.end_of_turn if chat.tokenizer.pad_token_id is None else chat.tokenizer.pad_token_id
    model.generation_config = GenerationConfig(eos_token_id=sorted(chat.stop_ids), pad_token_id=padding)
    model.save_pretrained(folder, state_dict=weights)
    chat.tokenizer.save_pretrained(folder)


def export_model(
    model: ModelSettings, source: Path | None, output: Path, dtype: Literal["float32", "bfloat16"]
) -> None:
    """Copy the model in the folder `source`, or else the base model, in the given precision."""
    settings = model_at(model, source)
    loaded = load_model(settings, getattr(torch, dtype))
    save_model(loaded, loaded.state_dict(), Chat(settings), output)
    if source and (source / ADAPTER_FOLDER).is_dir():
        shutil.copytree(source / ADAPTER_FOLDER, output / ADAPTER_FOLDER, dirs_exist_ok=True)


def weights_sha256(folder: Path) -> str:
    """The same as `cat *.safetensors | sha256sum`."""
    digest = hashlib.sha256()
    for shard in sorted(folder.glob("*.safetensors")):
        with shard.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()

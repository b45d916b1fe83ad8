"""Writes plain Hugging Face folders."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.action_chat import ActionChat, chat_for
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import is_multimodal, load_model, model_at
from nudgeflow.models.portability import make_portable
from nudgeflow.models.size import export_precision
from nudgeflow.models.source import ADAPTER_FOLDER, model_file
from nudgeflow.models.tool_calls import declare_calls
from nudgeflow.system.files import write_json

Weights = Iterable[tuple[str, Tensor]]

SHARD_BYTES = 2 * 10**9
FLATTENED_TOWERS = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def save_model(model: Any, weights: Weights | Mapping[str, Tensor], chat: Chat, folder: Path) -> None:
    """With the template and stop ids of training, and none of the base model's sampling defaults.

    The weights are written as they come, so only one shard of them is in memory.
    """
    padding = chat.end_of_turn if chat.tokenizer.pad_token_id is None else chat.tokenizer.pad_token_id
    model.generation_config = GenerationConfig(eos_token_id=sorted(chat.stop_ids) or None, pad_token_id=padding)
    for stale in folder.glob("model*.safetensors*"):
        stale.unlink()
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    parts, dtype = list[Path](), None
    for shard in _shards(_by_layer(model, ((name, tensor.cpu()) for name, tensor in pairs))):
        dtype = dtype or next(tensor.dtype for tensor in shard.values() if tensor.is_floating_point())
        # It turns the names and layouts back into those of the model's files.
        model.save_pretrained(folder, state_dict=_with_towers_nested(model, shard), max_shard_size="1000GB")
        parts.append((folder / "model.safetensors").rename(folder / f"model.safetensors.{len(parts)}"))
    _name_shards(parts)
    model.config.dtype = dtype  # transformers wrote that of the parameters, which may be frozen in bfloat16
    for name in model.config.sub_configs:
        if (inner := getattr(model.config, name, None)) is not None:
            inner.dtype = dtype
    model.config.save_pretrained(folder)
    declare_calls(chat)
    chat.save(folder)
    for name in PROCESSOR_FILES if is_multimodal(model.config) and not isinstance(chat, ActionChat) else ():
        if source := model_file(chat.source.name, chat.source.revision, name):
            shutil.copyfile(source, folder / name)
    make_portable(folder)


def as_stored(model: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """The weights as `save_model` would write them."""
    for layer in _by_layer(model, weights):
        yield from revert_weight_conversion(model, layer).items()


def _by_layer(model: Any, weights: Weights) -> Iterator[dict[str, Tensor]]:
    """Without tied copies. The tensors of a layer go together, since its files may fuse several of them."""
    untied = (pair for pair in weights if pair[0] not in model.all_tied_weights_keys)
    for _, pairs in groupby(untied, key=lambda pair: re.sub(r"(\.\d+)\..*|\.\w+$", r"\1", pair[0], count=1)):
        yield dict(pairs)


def _with_towers_nested(model: Any, shard: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers 5 reads a tower's weights with or without this level in their names. Without it, 4 draws its own."""
    for tower in (name for name, module in model.named_modules() if type(module).__name__ in FLATTENED_TOWERS):
        flat = re.compile(rf"^{re.escape(tower)}\.(?!vision_model\.)")
        shard = {flat.sub(f"{tower}.vision_model.", name): tensor for name, tensor in shard.items()}
    return shard


def _shards(layers: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for layer in layers:
        if shard and sum(tensor.nbytes for tensor in (shard | layer).values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= layer
    yield shard


def _name_shards(parts: list[Path]) -> None:
    if len(parts) == 1:
        parts[0].rename(parts[0].with_suffix(""))
        return
    places, size = dict[str, str](), sum(part.stat().st_size for part in parts)
    for number, part in enumerate(parts, 1):
        file = part.rename(part.with_name(f"model-{number:05d}-of-{len(parts):05d}.safetensors"))
        with safe_open(file, "pt") as stored:
            places |= dict.fromkeys(stored.keys(), file.name)
    write_json(file.with_name("model.safetensors.index.json"), {"metadata": {"total_size": size}, "weight_map": places})


def export_model(
    model: ModelSettings, source: Path | None, output: Path, dtype: Literal["auto", "float32", "bfloat16"]
) -> None:
    """Copy the model in the folder `source`, or else the base model, in the given precision."""
    settings = model_at(model, source)
    loaded = load_model(settings, getattr(torch, export_precision(settings, dtype)))
    save_model(loaded, loaded.state_dict(), chat_for(settings), output)
    if source and (source / ADAPTER_FOLDER).is_dir():
        shutil.copytree(source / ADAPTER_FOLDER, output / ADAPTER_FOLDER, dirs_exist_ok=True)


def weights_sha256(folder: Path) -> str:
    """The same as `cat *.safetensors | sha256sum`."""
    digest = hashlib.sha256()
    for shard in sorted(folder.glob("*.safetensors")):
        with shard.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()

"""Writes plain Hugging Face folders. The export of a model made elsewhere is checked against that model."""

import gc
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
from nudgeflow.errors import InputError
from nudgeflow.models.actions import ActionChat, chat_for
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import (
    export_precision,
    is_multimodal,
    load_model,
    load_tokenizer,
    load_whole,
    model_at,
    under_adapters,
)
from nudgeflow.models.merging import attach_adapter
from nudgeflow.models.portability import make_portable
from nudgeflow.models.source import ADAPTER_FOLDER, model_file
from nudgeflow.models.tool_calls import declare_calls
from nudgeflow.system.files import write_json

Weights = Iterable[tuple[str, Tensor]]

SHARD_BYTES = 2 * 10**9
FLATTENED_TOWERS = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

# For `check_export`: the text and the tokens that both models are run on, and how far their logits may differ.
PROBE_TEXT = "My card has not arrived, and it is 12 days late. What should I do now?\n3 + 45 = 48"
ADDED_TOKENS = 64  # only the last ones, as a vocabulary may reserve thousands
# In units of the spread of the source's logits. In bfloat16, rounding may send a token to another expert.
LARGEST_GAP_IN_FLOAT32, MEAN_GAP_IN_BFLOAT16 = 2e-3, 0.15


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


def _by_layer(model: Any, weights: Weights) -> Iterator[dict[str, Tensor]]:
    """Without tied copies. The tensors of a layer go together, since its files may fuse several of them."""
    untied = (pair for pair in weights if pair[0] not in model.all_tied_weights_keys)
    for _, pairs in groupby(untied, key=lambda pair: re.sub(r"(\.\d+)\..*|\.\w+$", r"\1", pair[0], count=1)):
        yield dict(pairs)


def _with_towers_nested(model: Any, shard: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds `vision_model.` to a vision tower's names. Without it, transformers 4 would give it random weights."""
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


def export_checked(model: ModelSettings, output: Path, dtype: Literal["auto", "float32", "bfloat16"]) -> None:
    """`export_model`, but it raises `InputError` unless the folder gives the tokens and the logits of its source.

    The source runs as transformers loads it, or as PEFT does, unmerged. One model is in memory at a time.
    """
    export_model(model, None, output, dtype)
    check_export(model, output, getattr(torch, export_precision(model, dtype)))


def check_export(model: ModelSettings, output: Path, dtype: torch.dtype) -> None:
    export, tokenizer = model_at(model, output), load_tokenizer(model)
    added = dict(sorted(tokenizer.added_tokens_decoder.items())[-ADDED_TOKENS:])
    text = PROBE_TEXT + "".join(token.content for token in added.values())
    if load_tokenizer(export).encode(text) != tokenizer.encode(text):
        raise _differs(model, "splits a text into other tokens")
    words = tokenizer.encode(PROBE_TEXT)
    probes = [words, [*words[:4], *added]]
    wanted, given = _logits(model, dtype, probes, model), _logits(export, dtype, probes, model)
    for theirs, ours in zip(wanted, given, strict=True):
        if not theirs.isfinite().all():
            raise InputError(f"{model.name} gives logits that are not numbers. Import an earlier checkpoint of it.")
        if theirs.shape != ours.shape:
            raise _differs(model, f"knows {ours.shape[-1]} tokens instead of {theirs.shape[-1]}")
        if not _are_close(theirs, ours, dtype):
            raise _differs(model, f"gives logits that differ from its own by up to {(theirs - ours).abs().max():.2g}")


def _logits(model: ModelSettings, dtype: torch.dtype, probes: list[list[int]], source: ModelSettings) -> list[Tensor]:
    gc.collect()  # frees the previous model, which has reference cycles
    loaded, missing = load_whole(base := under_adapters(model), dtype)
    if missing:
        lack = f"{len(missing)} of its weights, such as {missing[0]}, which would be random"
        if model != source:
            raise _differs(source, f"lacks {lack}")
        raise InputError(f"{base.name} lacks {lack}. Save the whole language model with save_pretrained.")
    adapted = loaded if base == model else attach_adapter(loaded, model)
    known = loaded.config.get_text_config().vocab_size  # a tokenizer may have more, so long as they are never used
    if base != model:
        _refuse_unknown_tokens(model, base, known)
    with torch.no_grad():
        rows = [torch.tensor([[token for token in probe if token < known]]) for probe in probes]
        return [adapted(input_ids=ids, use_cache=False).logits[0].float() for ids in rows]


def _refuse_unknown_tokens(adapter: ModelSettings, base: ModelSettings, known: int) -> None:
    """PEFT would draw their weights at random."""
    if (tokens := len(load_tokenizer(adapter))) > known and tokens > len(load_tokenizer(base)):
        raise InputError(
            f"The tokenizer of {adapter.name} has {tokens} tokens, but the adapter and its base have weights for "
            f"{known}. Save it again with save_pretrained(..., save_embedding_layers=True)."
        )


def _are_close(wanted: Tensor, given: Tensor, dtype: torch.dtype) -> bool:
    gaps = (given - wanted) / wanted.std(dim=-1, keepdim=True).clamp(min=1e-6)
    if dtype == torch.float32:
        return bool(gaps.abs().max() <= LARGEST_GAP_IN_FLOAT32)
    return bool(gaps.std(dim=-1).mean() <= MEAN_GAP_IN_BFLOAT16)  # a shift of all the logits changes nothing


def _differs(model: ModelSettings, how: str) -> InputError:
    if under_adapters(model) != model:
        remedy = "Set export.dtype to float32, or merge it with PEFT yourself and import the folder that you save."
    else:
        remedy = "Load it with transformers, save it with save_pretrained, and import that folder."
    return InputError(f"{model.name} cannot be imported as it is: its copy {how}. {remedy}")
